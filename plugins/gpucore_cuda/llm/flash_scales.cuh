// The scales of a step of KEYS in an int8 cache, for flash.cuh. They stay in float32: rounded to float16, a key's would
// put the same error into every term of its score. A value's scale joins the score as its logarithm, which keeps the
// weights within float16's range, and the softmax's denominator divides it out again.
#pragma once
#include "int8_cache.cuh"

struct __align__(16) StepScales {
    float of_keys[KEYS], logarithms[KEYS], inverses[KEYS]; // the last two are of the values'

    // A lane has four of each 16 keys, which lie together. `for_score` is for scores that lie as mma's sums do.
    static METHOD int place(int key) { return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2; }
    static METHOD float for_score(const float* all, int i) {
        float4 four = ((const float4*)all)[i / 8 * 4 + lane_index() % 4];
        return (&four.x)[i / 4 % 2 * 2 + i % 2];
    }

    // A thread copies one key's pair, and once that has come, finishes it.
    METHOD void copy(int key, const float* pair, bool exists) {
        copy_piece((uint8_t*)(of_keys + place(key)), pair, exists);
        copy_piece((uint8_t*)(inverses + place(key)), pair + 1, exists);
    }
    METHOD void finish(int key) {
        constexpr float LEAST = 1e-20f; // for values that are zero
        int at = place(key);
        float of_value = inverses[at] < LEAST ? LEAST : inverses[at] / CODE_UNIT;
        of_keys[at] /= CODE_UNIT, logarithms[at] = __log2f(of_value), inverses[at] = __fdividef(1, of_value);
    }

    METHOD void apply(float (&scores)[KEYS / 2]) const {
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] =
            fmaf(scores[i], for_score(of_keys, i), for_score(logarithms, i));
    }
    METHOD float inverse(int i) const { return for_score(inverses, i); }
};

DEVICE StepScales& scales_in(int stage) {
    SHARED StepScales all[STAGES];
    return all[stage];
}
