// How a warp multiplies a strip by N staged tokens.
#pragma once
#include "products.cuh"
#include "ring.cuh"
#include "tiles.cuh"

// Without asynchronous copies, the tokens come through the L1 cache.
template <int N> DEVICE void multiply_directly(float (&sums)[N / 2], uint (&a)[32], const uint8_t* x) {
    UNROLL for (int i = 0; i < 8; i++) {
        UNROLL for (int group = 0; group < N / 8; group++) {
            uint b[2];
            UNROLL for (int j = 0; j < 2; j++) { // volatile, or the compiler would load them all first, and spill
                const uint8_t* chunk = x + swizzled(lane_index() / 4, 2 * i + j, N) + 1024 * group;
                asm volatile("ld.global.u32 %0, [%1];" : "=r"(b[j]) : "l"(chunk + lane_index() % 4 * 4));
            }
            mma(sums + 4 * group, a + 4 * i, b[0], b[1]);
        }
    }
}

// Takes tiles up to item `end`. `readers` counts how many of the `warps` have finished with each slot of `x`.
template <class F, int N, class Weights, class Tokens>
DEVICE void multiply_streamed(float (&sums)[N / 2], Weights& weights, int end, Tokens& x, uint* readers, int warps) {
    weights.bytes = F::BYTES;
#pragma unroll 1
    for (; weights.item < end; weights.pop()) {
        const uint8_t* tile = weights.front();
        UNROLL for (int slab = 0; slab < F::SLABS; slab++) {
            uint a[32];
            Fragment<F>(tile, slab, lane_index()).decode(a);
            if constexpr (COPY == DIRECT) {
                multiply_directly<N>(sums, a, x.front()), x.pop();
            } else {
                multiply<N, SLAB>(sums, a, x.front(), [] {});
                __syncwarp();
                bool last = !lane_index() && atomicInc(readers + x.slot, warps - 1) == warps - 1; // which wraps to zero
                x.pop(__any_sync(ALL_LANES, last));
            }
        }
    }
}
