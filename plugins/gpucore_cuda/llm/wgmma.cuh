// Hopper's asynchronous products, which four warps issue together: sums[64, N] += a[64, 16] * b[16, N].
// Each warp holds 16 rows of `a` and of `sums` as for mma. `b` is in shared memory, as `swizzled` lays it out.
#pragma once
#include "warp.cuh"

// `panel_bytes` is the distance between panels, which only a transposed operand spans.
DEVICE uint64_t describe(const void* start, int panel_bytes = 16) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (uint)(panel_bytes / 16 << 16 | shared_address(start) % (1 << 18) / 16);
}

#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 4), SUMS4(i + 8), SUMS4(i + 12)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

template <int N, bool TRANSPOSED = false> DEVICE void wgmma(float* sums, const uint* a, uint64_t b) {
    static_assert(N == 32 || N == 64 || N == 128, "no such shape");
    if constexpr (N == 32)
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" FIRST_16
                     "}, {%16, %17, %18, %19}, %20, 1, 1, 1, %21;"
                     : SUMS16(0)
                     : OPERANDS);
    if constexpr (N == 64)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
                     "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                     : SUMS16(0), SUMS16(16)
                     : OPERANDS);
    if constexpr (N == 128)
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69;"
                     : SUMS16(0), SUMS16(16), SUMS16(32), SUMS16(48)
                     : OPERANDS);
}

// Keeps the compiler from moving work on these registers across this point.
template <int N> DEVICE void pin(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N> DEVICE void pin(uint (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory");
}
