// What a warp does as one: reductions, float16 pairs, and tensor-core products.
#pragma once

#define METHOD __device__ __forceinline__
#define EARLY GLOBAL   // marks a pointer that is read before await_previous_kernel(); see overlap.py
#define AWAITED GLOBAL // marks one that the next kernel may read early, since this one releases it only after its wait
#define UNROLL _Pragma("unroll")

constexpr uint ALL_LANES = ~0u;

DEVICE int lane_index() { return threadIdx.x % 32; }
// Tells the compiler that a value is the same in every lane, and keeps it from working that out again and again.
DEVICE uint uniform(uint value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE uint shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// Unlike __byte_perm, it heeds the top bit of a nibble, which asks for that byte's sign in all its bits.
DEVICE uint permute(uint low, uint high, uint nibbles) {
    uint four;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(four) : "r"(low), "r"(high), "r"(nibbles));
    return four;
}

DEVICE void prefetch_l2(const void* start, int bytes) {
    for (int at = 0; at < bytes; at += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)start + at));
}

DEVICE void prefetch_l1(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

// Over the lanes that lie STEP apart within each WIDTH.
template <int WIDTH = 32, int STEP = 1> DEVICE float warp_sum(float value) {
    UNROLL for (int mask = WIDTH / 2; mask >= STEP; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <int WIDTH = 32, int STEP = 1> DEVICE float warp_max(float value) {
    UNROLL for (int mask = WIDTH / 2; mask >= STEP; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

DEVICE int warp_greatest(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
    UNROLL for (int mask = 16; mask; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}
DEVICE int warp_least(int value) { return ~warp_greatest(~value); }

// For values that are not negative, whose bits order as they do.
DEVICE float warp_max_magnitude(float value) {
#if __CUDA_ARCH__ >= 800
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value)));
#else
    return warp_max(value);
#endif
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float magnitude(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }
DEVICE float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }
DEVICE float sum_of_squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

constexpr float LOG2_E = 1.44269504f;

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The power of two that takes `largest` to the top of float16's range, and its inverse.
struct Headroom {
    float gain, inverse;
    METHOD Headroom(float largest) {
        int exponent = max(__float_as_int(largest) >> 23, 15);
        gain = __int_as_float((268 - exponent) << 23), inverse = __int_as_float((exponent - 14) << 23);
    }
};

// A pair is two float16 values in one register.

DEVICE uint pair_of(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return float_to_half(low) | (uint)float_to_half(high) << 16;
#endif
}
DEVICE constexpr uint twice(uint bits) { return bits * 0x10001; }
DEVICE float pair_member(uint pair, int which) { return half_to_float(pair >> 16 * which); }
DEVICE uint pair_spread(uint pair, int which) {
    uint both;
    if (which)
        asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(both) : "r"(pair));
    else
        asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(both) : "r"(pair));
    return both;
}
DEVICE uint pair_multiply(uint a, uint b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE uint pair_subtract(uint a, uint b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE uint pair_fma(uint a, uint b, uint c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// sums[16, 8] += a[16, 16] * b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds:
// a[2 * j + h]: row g + 8h, pair t + 4j.   b0, b1: column g, pairs t and t + 4.   sums[2 * h + c]: row g + 8h, column
// 2t + c.
DEVICE void mma(float* sums, const uint* a, uint b0, uint b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int j = 0; j < 2; j++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * j]), "r"(a[2 * j + 1]), "r"(j ? b1 : b0));
    }
#endif
}

// The same with four bytes for each pair: unsigned in `a`, and signed in `b`.
DEVICE void mma(int* sums, const uint* a, uint b0, uint b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int i = 0; i < 4; i++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(i / 2 ? b1 : b0));
    }
#endif
}

// Four 8 by 8 matrices from shared memory. Lane 8m + r points at row r of matrix m.
template <bool TRANSPOSED = false> DEVICE uint4 load_matrices(const void* row) {
    uint4 m;
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    return m;
}

// Where 16-byte chunk `chunk` of row `row` lies among `rows` rows of float16, kept as panels 64 wide whose chunks are
// swizzled. Neither ldmatrix nor wgmma then meets a bank conflict.
DEVICE int swizzled(int row, int chunk, int rows) { return (chunk / 8 * rows + row) * 128 + ((chunk ^ row) & 7) * 16; }
