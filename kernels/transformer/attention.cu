// Paged attention, but for the kernel that a GPU attends with. Queries are [tokens, heads, size].
#include "attention.cuh"
#include "rope.cuh"

#define MAX_VECS 32
#define SQRT_HALF 0.70710678f

// Element `at` of a float32 result if there is one, or else of the cache.
DEVICE void put(GLOBAL float* floats, GLOBAL half* cache, int64_t at, float value) {
    if (floats)
        floats[at] = value;
    else
        store(cache, at, value);
}

// Norms and turns each head, by `group` threads: queries go to `queries`, scaled, and keys and values to the cache.
// If that is int8 they go to `fresh` instead, which is [tokens, 2 * KV heads, size], for `quantize_heads`.
// A row of qkv has a query head every `spacing` heads, and then `kv_parts` times the KV heads. Rope turns `turned`
// pairs.
KERNEL void place_heads(GLOBAL const float* qkv, OPTIONAL GLOBAL half* keys, OPTIONAL GLOBAL half* values,
                        OPTIONAL GLOBAL float* fresh, int cache_pages, GLOBAL const int* positions,
                        GLOBAL const int* tables, int sequences, int pages, OPTIONAL GLOBAL const int* starts,
                        int tokens, int heads, int kv_heads, int size, int spacing, int kv_parts,
                        OPTIONAL GLOBAL const float* frequencies, int turned, int interleaved, float magnitude,
                        float scale, float growth, int period, OPTIONAL GLOBAL const float* q_norm, float q_epsilon,
                        OPTIONAL GLOBAL const float* k_norm, float k_epsilon, int v_norm, float v_epsilon,
                        GLOBAL float* queries, int group) {
    SHARED float scratch[256];
    int64_t index = thread_index() / group;
    int placed = kv_parts ? heads + 2 * kv_heads : heads;
    int token = index / placed, head = index % placed, lane = threadIdx.x % group;
    Place place = place_of(min(token, tokens - 1), cache_pages, positions, tables, sequences, pages, starts);
    int position = token < tokens ? place.position : -1, is_query = head < heads, is_value = head >= heads + kv_heads;
    int column = is_query ? head * spacing : heads * spacing + (head - heads) % (kv_parts * kv_heads);
    GLOBAL const float* x = qkv + ((int64_t)token * (heads * spacing + kv_parts * kv_heads) + column) * size;
    GLOBAL const float* norm = is_query ? q_norm : k_norm;

    float squares = 0;
    if (q_norm || k_norm || v_norm) {
        for (int i = lane; position >= 0 && i < size; i += group) squares += x[i] * x[i];
        squares = group_sum(squares, group, scratch);
    }
    if (position < 0) return;
    int64_t slot = is_query ? (int64_t)token * heads + head
                   : fresh  ? (int64_t)token * 2 * kv_heads + head - heads
                            : slot_of(place, position, (head - heads) % kv_heads, kv_heads);
    GLOBAL float* floats = is_query ? queries : fresh;
    if (is_value) {
        float rms = v_norm ? rsqrtf(squares / size + v_epsilon) : 1;
        for (int i = lane; i < size; i += group) put(floats, values, slot * size + i, x[i] * rms);
        return;
    }

    float gain = norm ? rsqrtf(squares / size + (is_query ? q_epsilon : k_epsilon)) : 1;
    if (is_query) gain *= scale * (1 + growth * logf(position / period + 1.0f));
    Rope rope = {frequencies, turned, interleaved, magnitude};
    for (int pair = lane; pair < size / 2; pair += group) {
        int2 at = elements_of(rope, pair);
        float2 both = turn_pair(rope, pair, position, norm, x[at.x] * gain, x[at.y] * gain);
        put(floats, keys, slot * size + at.x, both.x), put(floats, keys, slot * size + at.y, both.y);
    }
}

// For an int8 cache, by `group` threads a head: applies the Hadamard transform to the queries and the fresh keys, in
// place, and stores the keys and the values. Without `fresh` there are only queries.
KERNEL void quantize_heads(GLOBAL float* queries, OPTIONAL GLOBAL float* fresh, GLOBAL int8_t* keys,
                           GLOBAL int8_t* values, GLOBAL float* scales, int cache_pages, GLOBAL const int* positions,
                           GLOBAL const int* tables, int sequences, int pages, OPTIONAL GLOBAL const int* starts,
                           int tokens, int heads, int kv_heads, int size, int group) {
    SHARED float scratch[256];
    int64_t index = thread_index() / group;
    int placed = fresh ? heads + 2 * kv_heads : heads, run = size & -size;
    int token = index / placed, head = index % placed, lane = threadIdx.x % group;
    Place place = place_of(min(token, tokens - 1), cache_pages, positions, tables, sequences, pages, starts);
    int count = token < tokens && place.position >= 0 ? size : 0, is_value = head >= heads + kv_heads;
    GLOBAL float* x = head < heads ? queries + ((int64_t)token * heads + head) * size
                                   : fresh + ((int64_t)token * 2 * kv_heads + head - heads) * size;

    for (int apart = 1; apart < run; apart *= 2) {
        for (int pair = lane; pair < count / 2 && !is_value; pair += group) {
            int i = 2 * pair - (pair & (apart - 1));
            float a = x[i], b = x[i + apart];
            x[i] = (a + b) * SQRT_HALF, x[i + apart] = (a - b) * SQRT_HALF;
        }
        __syncthreads();
    }
    float largest = 0;
    for (int i = lane; i < count; i += group) largest = fmaxf(largest, fabsf(x[i]));
    float scale = group_max(largest, group, scratch) / 127;
    if (!count || head < heads) return;
    int64_t slot = slot_of(place, place.position, (head - heads) % kv_heads, kv_heads);
    GLOBAL int8_t* codes = (is_value ? values : keys) + slot * size;
    for (int i = lane; i < size; i += group) codes[i] = (int)rintf(x[i] / fmaxf(scale, FLT_MIN));
    if (lane == 0) scales[2 * slot + is_value] = scale;
}

// For a CPU: a thread takes one query through all its keys.
KERNEL void attend_alone(GLOBAL const float* queries, GLOBAL const void* keys, GLOBAL const void* values,
                         OPTIONAL GLOBAL const float* scales, int cache_pages, GLOBAL const int* positions,
                         GLOBAL const int* tables, int sequences, int pages, OPTIONAL GLOBAL const int* starts,
                         int tokens, int heads, int kv_heads, int size, int window, OPTIONAL GLOBAL const float* sinks,
                         int ragged, GLOBAL float* out) {
    int64_t index = thread_index();
    int token = index / heads, kv_head = index % heads / (heads / kv_heads), vecs = (size + VEC - 1) / VEC;
    if (token >= tokens) return;
    Place place = place_of(token, cache_pages, positions, tables, sequences, pages, starts);
    int position = place.position, int8 = scales ? 1 : 0;

    Vec16 query[MAX_VECS], mixed[MAX_VECS];
    for (int r = 0; r < vecs; r++) {
        query[r] = position < 0 ? zero_vec() : vec_at(FLOAT32, (Bytes)(queries + index * size), r * VEC, size, ragged);
        mixed[r] = zero_vec();
    }
    float best = sinks ? sinks[index % heads] : -INFINITY, total = 1;
    for (int seen = first_seen(position, window); seen <= position; seen++) {
        int64_t slot = slot_of(place, seen, kv_head, kv_heads);
        Sum sum = zero_sum();
        for (int r = 0; r < vecs; r++)
            sum = add_products(sum, query[r], cached_vec(int8, (Bytes)keys, slot, r, size, ragged));
        float score = total_of(sum) * (int8 ? scales[2 * slot] : 1), lesser = expf(-fabsf(score - best));
        float kept = score > best ? lesser : 1, weight = score > best ? 1 : lesser;
        best = fmaxf(best, score), total = total * kept + weight;
        if (int8) weight *= scales[2 * slot + 1];
        for (int r = 0; r < vecs; r++)
            mixed[r] = blend(mixed[r], kept, cached_vec(int8, (Bytes)values, slot, r, size, ragged), weight);
    }
    for (int r = 0; r < vecs; r++) {
        float some[VEC];
        spill(mixed[r], some);
        for (int i = 0; i < min(VEC, size - r * VEC); i++) out[index * size + r * VEC + i] = some[i] / total;
    }
}

// Joins the parts that attention_blocks.cu made of each query's keys, with a thread for each element.
KERNEL void join_splits(GLOBAL const float* parts, int splits, int size, int64_t count, GLOBAL float* out) {
    int64_t index = thread_index();
    if (index >= count) return;
    parts += index / size * splits * (size + 2);
    float best = -FLT_MAX, total = 0, sum = 0;
    for (int split = 0; split < splits; split++) best = fmaxf(best, parts[split * (size + 2) + size]);
    for (int split = 0; split < splits; split++, parts += size + 2) {
        float weight = expf(parts[size] - best);
        total += weight * parts[size + 1], sum += weight * parts[index % size];
    }
    out[index] = total == 0 ? 0 : sum / total;
}

// Multiplies each element by the sigmoid of its gate. Padding stays zero, whatever its gates are.
KERNEL void apply_gates(GLOBAL const float* qkv, int row_width, int width, int size, int64_t count, GLOBAL float* out) {
    int64_t index = thread_index();
    if (index >= count || out[index] == 0) return;
    int column = index % width;
    out[index] /= 1 + expf(-qkv[index / width * row_width + column + (column / size + 1) * size]);
}
