// What happens to a head before attention: its norm, rope, and rounding to float16. A warp takes a head of SIZE.
#pragma once
#include "warp.cuh"

constexpr int PAGE = 64;
constexpr float LOG2_E = 1.44269504f, NO_SCORE = -1e30f; // finite, so that the difference of two is not NaN

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A lane's pairs of one head.
struct Head {
    static constexpr int PAIRS = SIZE / 64;
    float2 pairs[PAIRS];

    static METHOD int2 elements(int i, bool interleaved) {
        int pair = 32 * i + lane_index();
        return interleaved ? int2{2 * pair, 2 * pair + 1} : int2{pair, pair + SIZE / 2};
    }

    static METHOD Head read(const float* from, bool interleaved) {
        Head head;
        UNROLL for (int i = 0; i < PAIRS; i++) {
            int2 at = elements(i, interleaved);
            head.pairs[i] = {from[at.x], from[at.y]};
        }
        return head;
    }

    // The cosine and sine for each pair.
    static METHOD Head turns(const float* frequencies, int position, float magnitude) {
        Head head;
        UNROLL for (int i = 0; i < PAIRS; i++) {
            float angle = __fmul_rn(position, frequencies[32 * i + lane_index()]), whole = rintf(angle * 0.15915494f);
            angle = fmaf(whole, 1.7484555e-7f, fmaf(whole, -6.2831855f, angle)); // 2 pi in two parts
            head.pairs[i] = {__cosf(angle) * magnitude, __sinf(angle) * magnitude};
        }
        return head;
    }

    METHOD void normalise(const Head& weight, float epsilon) {
        float squares = 0;
        for (float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
        float rms = rsqrtf(warp_sum(squares) / SIZE + epsilon);
        UNROLL for (int i = 0; i < PAIRS; i++) pairs[i].x *= rms * weight.pairs[i].x,
            pairs[i].y *= rms * weight.pairs[i].y;
    }

    METHOD void turn(const Head& turns, float scale) {
        UNROLL for (int i = 0; i < PAIRS; i++) {
            float2 p = pairs[i], by = turns.pairs[i];
            pairs[i] = {(p.x * by.x - p.y * by.y) * scale, (p.x * by.y + p.y * by.x) * scale};
        }
    }

    METHOD void write(half* to, bool interleaved) const {
        UNROLL for (int i = 0; i < PAIRS; i++) {
            int2 at = elements(i, interleaved);
            store(to, at.x, pairs[i].x), store(to, at.y, pairs[i].y);
        }
    }
};

// Where a position of one KV head lies in the cache, in elements.
DEVICE int64_t cache_offset(int page, int kv_head, int kv_heads, int position) {
    return (((int64_t)page * kv_heads + kv_head) * PAGE + position % PAGE) * SIZE;
}
