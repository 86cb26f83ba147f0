// Stores that land in the shared memory of all the CLUSTER blocks of a cluster, and that each of those counts.
// That needs no fence, unlike a barrier of the cluster. Only Hopper's machine code has them, for the reason in
// ring.cuh.
#pragma once
#include "warp.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#undef CLUSTER
#define CLUSTER 1
#endif

#if CLUSTER > 1
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)

struct Broadcast {
    static METHOD uint barrier() {
        SHARED uint64_t counting;
        return shared_address(&counting);
    }
    static METHOD uint in_block(uint address, int after) {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"((blockIdx.x + after) % CLUSTER));
        return address;
    }

    // Every thread calls these three, in this order, and stores between the last two. Each block will store `bytes`.
    static METHOD void open(int bytes) {
        if (!threadIdx.x)
            asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                         "fence.mbarrier_init.release.cluster;" ::"r"(barrier()),
                         "r"((CLUSTER - 1) * bytes)
                         : "memory");
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
    static METHOD void await_blocks() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
    static METHOD void await_stores() {
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again;}" ::"r"(
                barrier())
            : "memory");
    }

    static METHOD void store(uint4& place, uint4 value) {
        place = value;
        UNROLL for (int after = 1; after < CLUSTER; after++) asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                in_block(shared_address(&place), after)),
            "r"(in_block(barrier(), after)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
    }
    static METHOD void store(float& place, float value) {
        place = value;
        UNROLL for (int after = 1; after < CLUSTER; after++) asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                in_block(shared_address(&place), after)),
            "r"(in_block(barrier(), after)), "f"(value));
    }
};

#else
#define CLUSTER_OF(blocks)

struct Broadcast {
    static METHOD void open(int) {}
    static METHOD void await_blocks() {}
    static METHOD void await_stores() {}
    template <class T> static METHOD void store(T& place, T value) { place = value; }
};
#endif
