// A queue of equal items that lie one after another in global memory, copied ahead into shared memory.
// COPY says how: by TMA, by each lane's asynchronous copies, or not at all.
#pragma once
#include "warp.cuh"

#define DIRECT 0
#define CP_ASYNC 1
#define TMA 2

// RTX 50 cards turn a bulk copy to a cluster's memory into a call to the driver, which is slow and takes gigabytes.
// So only Hopper's own machine code has that form. PTX may end up on any card. The block's form came with CUDA 12.8.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TMA_TARGET "shared::cluster"
#elif __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define TMA_TARGET "shared::cta"
#endif

#if __CUDA_ARCH__ < 800 // A build for an older card gets the best that it has.
#undef COPY
#define COPY DIRECT
#elif COPY == TMA && !defined(TMA_TARGET)
#undef COPY
#define COPY CP_ASYNC
#endif

constexpr int MAX_DEPTH = 8;

#if COPY != DIRECT
// Until the mbarrier at this shared address has completed the phase of this parity.
DEVICE void await_phase(uint barrier, int phase) {
    asm volatile("{.reg .pred done; again:"
#if COPY == TMA
                 "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
#else
                 "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
#endif
                 "@!done bra again;}" ::"r"(barrier),
                 "r"(phase)
                 : "memory");
}
#endif

// STREAMED items are read once, and so should be the first to leave the L2 cache.
// A CYCLIC queue goes round the same `period` items again and again.
template <bool STREAMED, bool CYCLIC = false> struct Ring {
    const uint8_t* source;
    int count, bytes;
    uint8_t* slots;
    int depth;
    uint barriers; // the shared address of one a slot
    int period = 0, item = 0, slot = 0, phase = 0;

    METHOD const uint8_t* address(int which) const {
        return source + (int64_t)(CYCLIC ? which % period : which) * bytes;
    }

    // One warp calls `open` and then `fill`.
    METHOD void open() {
#if COPY != DIRECT
        if (lane_index() < depth)
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barriers + 8 * lane_index()),
                         "n"(COPY == TMA ? 1 : 32)
                         : "memory");
#endif
#if COPY == TMA
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        __syncwarp();
    }

    template <class Pause> METHOD void fill(Pause before) {
        for (int i = 0; i < min(depth, count); i++) before(i), fetch(i, i);
    }
    METHOD void fill() {
        fill([](int) {});
    }

    METHOD const uint8_t* front() {
#if COPY == DIRECT
        return address(item);
#else
        await_phase(barriers + 8 * slot, phase);
        return slots + slot * bytes;
#endif
    }

    // The last warp to finish with an item refills its slot.
    METHOD void pop(bool last = true) {
        __syncwarp();
        if (last && item + depth < count) fetch(item + depth, slot);
        item++;
        if (++slot == depth) slot = 0, phase ^= 1;
    }

    METHOD void fetch(int which, int into) {
#if COPY != DIRECT
        const uint8_t* from = address(which);
        uint to = shared_address(slots + into * bytes), barrier = barriers + 8 * into;
#endif
#if COPY == TMA
        constexpr uint64_t EVICT_FIRST = 0x12f0000000000000, EVICT_NORMAL = 0x1000000000000000;
        asm volatile("{.reg .pred one; elect.sync _|one, -1;"
                     "@one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                     "@one cp.async.bulk." TMA_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;}" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(barrier), "l"(STREAMED ? EVICT_FIRST : EVICT_NORMAL)
                     : "memory");
#elif COPY == CP_ASYNC
        for (int at = lane_index() * 16; at < bytes; at += 512)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at) : "memory");
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
    }
};

// When to fetch `item` early, if the block's copies are to take `pace` cycles a KiB. Any faster, and what the kernel
// ahead reads would queue behind them.
template <bool STREAMED> DEVICE uint paced(const Ring<STREAMED>& ring, int item, int workers, int pace) {
    return (item * workers + threadIdx.x / 32) * (ring.bytes * pace / 1024);
}
