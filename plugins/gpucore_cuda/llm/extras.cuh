// A row of qkv, and what `AttentionExtras` adds. Each extra is a constant, so a model pays only for those that it has:
// GATED, SINKS, V_NORM, TEMPERATURE, and KV_PARTS, which is 2 for keys and values, 1 for only keys, or 0.
// GROUP query heads share a KV head.
#pragma once
#include "heads.cuh"

constexpr int KV_WRITES = KV_PARTS ? 2 : 0; // heads that a token adds to the cache, for each KV head

// Where each head of a token starts.
struct Row {
    const float* start;
    int kv_heads;

    METHOD Row(const float* qkv, int64_t token, int kv_heads)
        : start(qkv + token * kv_heads * (GROUP * (1 + GATED) + KV_PARTS) * SIZE), kv_heads(kv_heads) {}

    METHOD const float* query(int head) const { return start + head * (1 + GATED) * SIZE; }
    METHOD const float* gates(int head) const { return query(head) + SIZE; }
    METHOD const float* key(int kv_head) const { return query(kv_heads * GROUP) + kv_head * SIZE; }
    METHOD const float* value(int kv_head) const { return key(KV_PARTS == 2 ? kv_heads + kv_head : kv_head); }
};

// What a query is multiplied by. Scores are kept in base 2.
DEVICE float query_scale(float scale, float growth, int period, int position) {
    return scale * LOG2_E * (TEMPERATURE ? 1 + growth * __logf(max(position, 0) / period + 1.0f) : 1);
}

// The softmax's denominator, from the weights of the keys, which are relative to the score `top`.
DEVICE float with_sink(float mass, float top, float sink) {
    return SINKS ? mass + exp2_fast(sink * LOG2_E - top) : mass;
}

DEVICE float gated(float x, float gate) { return GATED ? __fdividef(x, 1 + exp2_fast(-gate * LOG2_E)) : x; }
DEVICE float4 gated(float4 x, float4 gates) {
    return {gated(x.x, gates.x), gated(x.y, gates.y), gated(x.z, gates.z), gated(x.w, gates.w)};
}
