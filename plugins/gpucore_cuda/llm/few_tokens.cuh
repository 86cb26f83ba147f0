// The arithmetic of matvec.cuh for 2 to 8 TOKENS, each of which is a column of the tensor cores' product.
// Weights are decoded to float16, as in matmul.cuh. A token is float16 too, with a scale for each slab.
#pragma once
#include "cluster.cuh"
#include "tiles.cuh"

// A slab of x in shared memory.
struct Staged {
    uint4 quarters[TOKENS][4][4]; // by token, quarter and run
    float scales[8];

    // Odd tokens swap their quarters, so that two tokens' lanes meet no bank conflict.
    METHOD uint4& at(int token, int quarter, int run) { return quarters[token][quarter ^ token % 2][run]; }
};

struct Staging {}; // the same for all types
template <class F> DEVICE Staging staging_for() { return {}; }

// A warp stages two slabs of a token, of which each lane has eight inputs.
DEVICE void stage_slabs(float4 a, float4 b, Staging, Staged& staged, int token) {
    Headroom room(warp_max<16>(fmaxf(magnitude(a), magnitude(b))));
    a = a * room.gain, b = b * room.gain;
    uint4 pairs{pair_of(a.x, a.y), pair_of(a.z, a.w), pair_of(b.x, b.y), pair_of(b.z, b.w)};
    Broadcast::store(staged.at(token, lane_index() % 4, lane_index() / 4 % 4), pairs);
    if (lane_index() % 16 == 0) Broadcast::store(staged.scales[token], room.inverse);
}

using Partial = float;

// A warp's sums for a strip, as mma holds them. Those of columns past the tokens mean nothing.
struct Totals {
    float sums[4] = {};

    template <class F> METHOD void add(const Fragment<F>& weights, Staged& x) {
        int run = lane_index() % 4, token = min(lane_index() / 4, TOKENS - 1);
        uint a[32];
        weights.decode(a);
        float slab[4] = {};
        UNROLL for (int quarter = 0; quarter < 4; quarter++) {
            uint4 b = x.at(token, quarter, run);
            mma(slab, a + 8 * quarter, b.x, b.y), mma(slab, a + 8 * quarter + 4, b.z, b.w);
        }
        float2 scales = ((const float2*)x.scales)[run];
        UNROLL for (int i = 0; i < 4; i++) sums[i] += slab[i] * (i % 2 ? scales.y : scales.x);
    }

    // This lane's first float among the strip's Partials.
    static METHOD int place() { return lane_index() % 4 * 2 * STRIP + lane_index() / 4; }

    METHOD void move_to(float* place) {
        UNROLL for (int i = 0; i < 4; i++) {
            if (lane_index() % 4 * 2 + i % 2 < TOKENS) place[i % 2 * STRIP + i / 2 * 8] = sums[i];
            sums[i] = 0;
        }
    }
};

DEVICE float sum_of(float value) { return value; }
