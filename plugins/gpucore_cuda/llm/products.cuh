// sums[16, N] += a[16, K] * b[K, N] for each warp, where `a` and `sums` are in registers as for mma, and `b` is in
// shared memory as `swizzled` lays it out. A row there is a column of `b`, or if TRANSPOSED a row of it.
// With WGMMA, four warps issue Hopper's asynchronous products together, and `meanwhile` runs while they are under way.
#pragma once
#include "wgmma.cuh"

#if WGMMA && defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Starts the product. Nothing may touch `sums` or `a` until it has been awaited.
template <int N, int K, bool TRANSPOSED = false>
DEVICE void start_product(float (&sums)[N / 2], uint (&a)[K / 4], const uint8_t* b) {
    constexpr int AT_ONCE = N < 128 ? N : 128;
    uint64_t start = describe(b, TRANSPOSED ? K * 128 : 16);
    pin(a), pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < K; k += 16) UNROLL for (int n = 0; n < N; n += AT_ONCE) {
        int offset = TRANSPOSED ? swizzled(k, n / 8, K) : swizzled(n, k / 8, N);
        wgmma<AT_ONCE, TRANSPOSED>(sums + n / 2, a + k / 4, start + offset / 16);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest PENDING products, the last of which gives `sums`.
template <int PENDING, int N> DEVICE void await_product(float (&sums)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(sums);
}

template <int N, int K, bool TRANSPOSED = false, class Work>
DEVICE void multiply(float (&sums)[N / 2], uint (&a)[K / 4], const uint8_t* b, Work meanwhile) {
    start_product<N, K, TRANSPOSED>(sums, a, b);
    meanwhile();
    await_product<0>(sums);
}

#else

template <int N, int K, bool TRANSPOSED = false, class Work>
DEVICE void multiply(float (&sums)[N / 2], uint (&a)[K / 4], const uint8_t* b, Work meanwhile) {
    int lane = lane_index();
    meanwhile();
    UNROLL for (int k = 0; k < K; k += TRANSPOSED ? 16 : 32) {
        UNROLL for (int n = 0; n < N; n += TRANSPOSED ? 16 : 8) {
            uint4 m = TRANSPOSED ? load_matrices<true>(b + swizzled(lane % 16, n / 8 + lane / 16, K) + 128 * k)
                                 : load_matrices(b + swizzled(lane % 8, k / 8 + lane / 8, N) + 128 * n);
            mma(sums + n / 2, a + k / 4, m.x, m.y);
            mma(sums + n / 2 + 4 * TRANSPOSED, a + k / 4 + 4 * !TRANSPOSED, m.z, m.w);
        }
    }
}

#endif
