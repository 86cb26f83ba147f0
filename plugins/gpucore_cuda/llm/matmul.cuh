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

// The warps that have finished with each slot of a ring that they share. It lies in shared memory.
struct Readers {
    uint counts[MAX_DEPTH];
    uint64_t barriers[MAX_DEPTH]; // which order the warps' loads before the refill; wgmma's wait needs none

    METHOD void init(int warps) {
        if (threadIdx.x >= MAX_DEPTH) return;
        counts[threadIdx.x] = 0;
#if COPY != DIRECT && !WGMMA
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barriers + threadIdx.x)), "r"(32 * warps)
                     : "memory");
#endif
    }

    // Whether this warp is the last, and so may refill the slot.
    METHOD bool leave(int slot, int phase, int warps) {
        __syncwarp();
#if COPY != DIRECT && !WGMMA
        uint barrier = shared_address(barriers + slot);
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); // each lane, for its own loads
#endif
        bool last =
            __any_sync(ALL_LANES, !lane_index() && atomicInc(counts + slot, warps - 1) == warps - 1); // wraps to 0
#if COPY != DIRECT && !WGMMA
        if (last) await_phase(barrier, phase);
#endif
        return last;
    }
};

// Takes tiles up to item `end`, as one of so many `warps`.
template <class F, int N, class Weights, class Tokens>
DEVICE void multiply_streamed(float (&sums)[N / 2], Weights& weights, int end, Tokens& x, Readers& readers, int warps) {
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
                x.pop(readers.leave(x.slot, x.phase, warps));
            }
        }
    }
}
