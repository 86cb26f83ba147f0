// Attention within texts packed end to end. qkv is [tokens, 3, heads, HEAD], and out [tokens, heads, HEAD].
// A warp takes 16 neighbouring queries of one head, whichever texts they are in, through all the keys of those texts,
// with a running softmax. Texts are short, so it needs no shared memory: the L1 cache serves the block's other warps.
// variants: HEAD=32,64 BIASED=0,1
// targets: sm_75+
#include "eights.cuh"

constexpr int PARTS = HEAD / 32, KEYS = 32; // a lane holds 8 columns of each part; keys are taken KEYS at a time

DEVICE uint transposed(uint matrix) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

KERNEL void __launch_bounds__(128, HEAD > 64 ? 2 : 4)
    attend(const half* qkv, const int2* spans, OPTIONAL const float* bias, int reach, half* out, int tokens,
           int heads) {
    release_next_kernel();
    int g = lane_index() / 4, t = lane_index() % 4, head = blockIdx.x % heads, width = heads * HEAD;
    int top = (blockIdx.x / heads * 4 + warp_index()) * 16;
    auto find = [&](int token, int third) {
        return qkv + (int64_t)(3 * min(token, tokens - 1) + third) * width + head * HEAD;
    };
    auto fetch = [&](int token, int third, int part) {
        return *(const uint4*)(find(token, third) + 32 * part + 8 * t);
    };
    await_previous_kernel();
    if (top >= tokens) return;

    // With every warp asking for its own tokens' keys and values now, the loop below seldom waits for memory.
    prefetch(find(top + lane_index() / 2, 1 + lane_index() % 2));

    // Index h picks one of the lane's two queries, top + g + 8h.
    uint4 queries[2][PARTS];
    int2 span[2];
    UNROLL for (int h = 0; h < 2; h++) {
        int token = min(top + g + 8 * h, tokens - 1);
        int2 given = spans[token];
        span[h] = {min(max(given.x, 0), token), min(max(given.y, token + 1), tokens)};
        UNROLL for (int part = 0; part < PARTS; part++) queries[h][part] = fetch(top + g + 8 * h, 0, part);
    }
    int first = warp_least(min(span[0].x, span[1].x)), end = warp_greatest(max(span[0].y, span[1].y));

    float sums[PARTS][4][4] = {}, highest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {}, scale = LOG2_E * rsqrtf(HEAD);
    for (int start = first; start < end; start += KEYS) {
        uint4 values[KEYS / 8][PARTS];
        float scores[KEYS / 8][4] = {};
        UNROLL for (int j = 0; j < KEYS / 8; j++) UNROLL for (int part = 0; part < PARTS; part++) {
            int key = min(start + 8 * j + g, end - 1);
            multiply_32(scores[j], queries[0][part], queries[1][part], fetch(key, 1, part));
            values[j][part] = fetch(key, 2, part);
        }

        uint weights[KEYS / 8][2];
        UNROLL for (int h = 0; h < 2; h++) {
            float most = highest[h];
            UNROLL for (int j = 0; j < KEYS / 8; j++) UNROLL for (int c = 0; c < 2; c++) {
                int key = start + 8 * j + 2 * t + c;
                float score = scores[j][2 * h + c] * scale;
                if (BIASED)
                    score += LOG2_E *
                             bias[head * (2 * reach + 1) + reach + min(max(key - (top + g + 8 * h), -reach), reach)];
                scores[j][2 * h + c] = (uint)(key - span[h].x) < (uint)(span[h].y - span[h].x) ? score : -INFINITY;
                most = fmaxf(most, scores[j][2 * h + c]);
            }
            most = warp_max<4>(most);
            float fade = exp2_fast(highest[h] - most);
            highest[h] = most, total[h] *= fade;
            UNROLL for (int i = 0; i < HEAD / 4; i++) sums[i / 8][i / 2 % 4][2 * h + i % 2] *= fade;
            UNROLL for (int j = 0; j < KEYS / 8; j++) {
                float even = exp2_fast(scores[j][2 * h] - most), odd = exp2_fast(scores[j][2 * h + 1] - most);
                total[h] += even + odd, weights[j][h] = pair_of(even, odd);
            }
        }

        // Register i of a lane's values holds columns 8t + 2i and the next, so its sums are for those very columns.
        UNROLL for (int j = 0; j < KEYS / 8; j += 2) UNROLL for (int part = 0; part < PARTS; part++)
            UNROLL for (int i = 0; i < 4; i++) mma(sums[part][i], weights[j], transposed((&values[j][part].x)[i]),
                                                   transposed((&values[j + 1][part].x)[i]));
    }

    UNROLL for (int h = 0; h < 2; h++) {
        float share = __fdividef(1, warp_sum<4>(total[h]));
        int64_t token = top + g + 8 * h;
        UNROLL for (int part = 0; part < PARTS; part++) {
            Eight result;
            UNROLL for (int i = 0; i < 8; i++) result[i] = sums[part][i / 2][2 * h + i % 2] * share;
            if (token < tokens) result.store(out, token * width + head * HEAD + 32 * part + 8 * t);
        }
    }
}
