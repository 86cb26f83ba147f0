// The portable subset: what lets one source compile as CUDA C++ and as OpenCL C 1.2. docs/kernels.md defines it.
// A backend's prelude comes first. It may define WARP, and HAS_PTX where inline PTX works.
#pragma once

#define OPTIONAL // marks a pointer parameter that may be None

#ifdef __OPENCL_VERSION__

#define KERNEL __kernel
#define DEVICE static inline __attribute__((overloadable, always_inline))
#define GLOBAL __global
#define SHARED __local __attribute__((aligned(16)))
#define LOCAL __local
#define CONSTANT __constant
#define RESTRICT restrict
#define MAX_THREADS(n)

// CUDA's own spellings, for code that was written there first.
#define __device__ __attribute__((overloadable, always_inline))
#define __forceinline__
#define __shared__ __local

#ifndef WARP
#define WARP 1
#endif
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef char int8_t;
typedef uchar uint8_t;
typedef short int16_t;
typedef ushort uint16_t;
typedef int int32_t;
typedef uint uint32_t;
typedef long int64_t;
typedef ulong uint64_t;

#define GPUCORE_XYZ(query) ((uint3)((uint)query(0), (uint)query(1), (uint)query(2)))
#define threadIdx GPUCORE_XYZ(get_local_id)
#define blockIdx GPUCORE_XYZ(get_group_id)
#define blockDim GPUCORE_XYZ(get_local_size)
#define gridDim GPUCORE_XYZ(get_num_groups)
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#define make_float2(x, y) ((float2)(x, y))
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define make_int2(x, y) ((int2)(x, y))
#define make_int4(x, y, z, w) ((int4)(x, y, z, w))
#define make_uint2(x, y) ((uint2)(x, y))
#define make_uint4(x, y, z, w) ((uint4)(x, y, z, w))
#define __float_as_int(x) as_int((float)(x))
#define __float_as_uint(x) as_uint((float)(x))
#define __int_as_float(x) as_float((int)(x))
#define __uint_as_float(x) as_float((uint)(x))
#define __popc(x) ((int)popcount((uint)(x)))
#define __clz(x) ((int)clz((uint)(x)))

// Functions, so that an int argument converts as it does in CUDA.
#define GPUCORE_MATH(name, builtin)                                                                                    \
    DEVICE float name(float x) { return builtin(x); }
GPUCORE_MATH(fabsf, fabs)
GPUCORE_MATH(sqrtf, sqrt)
GPUCORE_MATH(rsqrtf, rsqrt)
GPUCORE_MATH(expf, exp)
GPUCORE_MATH(exp2f, exp2)
GPUCORE_MATH(logf, log)
GPUCORE_MATH(log2f, log2)
GPUCORE_MATH(sinf, sin)
GPUCORE_MATH(cosf, cos)
GPUCORE_MATH(tanhf, tanh)
GPUCORE_MATH(erff, erf)
GPUCORE_MATH(floorf, floor)
GPUCORE_MATH(ceilf, ceil)
GPUCORE_MATH(rintf, rint)
DEVICE float fminf(float x, float y) { return fmin(x, y); }
DEVICE float fmaxf(float x, float y) { return fmax(x, y); }
DEVICE float powf(float x, float y) { return pow(x, y); }
DEVICE float fmaf(float x, float y, float z) { return fma(x, y, z); }

#define GPUCORE_ATOMICS(space, type)                                                                                   \
    DEVICE type atomicAdd(volatile space type* p, type v) { return atomic_add(p, v); }                                 \
    DEVICE type atomicMin(volatile space type* p, type v) { return atomic_min(p, v); }                                 \
    DEVICE type atomicMax(volatile space type* p, type v) { return atomic_max(p, v); }                                 \
    DEVICE type atomicAnd(volatile space type* p, type v) { return atomic_and(p, v); }                                 \
    DEVICE type atomicOr(volatile space type* p, type v) { return atomic_or(p, v); }                                   \
    DEVICE type atomicExch(volatile space type* p, type v) { return atomic_xchg(p, v); }                               \
    DEVICE type atomicCAS(volatile space type* p, type expected, type v) { return atomic_cmpxchg(p, expected, v); }
// OpenCL 1.2 has no float atomics, so swap the bits until no other thread got in between.
#define GPUCORE_ALL_ATOMICS(space)                                                                                     \
    GPUCORE_ATOMICS(space, int)                                                                                        \
    GPUCORE_ATOMICS(space, uint)                                                                                       \
    DEVICE float atomicAdd(volatile space float* p, float v) {                                                         \
        uint expected, seen = 0;                                                                                       \
        do {                                                                                                           \
            expected = seen;                                                                                           \
            seen = atomic_cmpxchg((volatile space uint*)p, expected, as_uint(as_float(expected) + v));                 \
        } while (seen != expected);                                                                                    \
        return as_float(seen);                                                                                         \
    }
GPUCORE_ALL_ATOMICS(__global)
GPUCORE_ALL_ATOMICS(__local)

DEVICE float half_to_float(ushort bits) { return vload_half(0, (const half*)&bits); }
DEVICE ushort float_to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half*)&bits);
    return bits;
}
DEVICE float4 load4(GLOBAL const float* p, int64_t i) {
#ifdef HAS_PTX // vload4 would be four loads there
    if (!((size_t)(p + i) & 15)) return *(GLOBAL const float4*)(p + i);
#endif
    return vload4(0, p + i);
}
DEVICE float4 load4(GLOBAL const half* p, int64_t i) { return vload_half4(0, p + i); }
DEVICE void store4(GLOBAL float* p, int64_t i, float4 v) { vstore4(v, 0, p + i); }
DEVICE void store4(GLOBAL half* p, int64_t i, float4 v) { vstore_half4_rte(v, 0, p + i); }

#else

#define KERNEL extern "C" __global__
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define LOCAL
#define CONSTANT __constant__ const
#define RESTRICT __restrict__
#define MAX_THREADS(n) __launch_bounds__(n)

#ifndef WARP
#define WARP 32
#endif
#ifdef __CUDA_ARCH__
#define HAS_PTX __CUDA_ARCH__
#endif
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 3.402823466e+38f
#define INT_MAX 2147483647

typedef signed char int8_t;
typedef unsigned char uint8_t, uchar;
typedef short int16_t;
typedef unsigned short uint16_t, ushort;
typedef int int32_t;
typedef unsigned uint32_t, uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;

// Storage alone, as in OpenCL. It also spares the compiler the toolkit's headers.
struct half {
    ushort bits;
};

DEVICE float half_to_float(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE ushort float_to_half(float value) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
DEVICE float4 load4(const float* p, int64_t i) {
    p += i;
    return (size_t)p & 15 ? make_float4(p[0], p[1], p[2], p[3]) : *(const float4*)p;
}
DEVICE float4 load4(const half* p, int64_t i) {
    p += i;
    ushort4 v = (size_t)p & 7 ? make_ushort4(p[0].bits, p[1].bits, p[2].bits, p[3].bits) : *(const ushort4*)p;
    return make_float4(half_to_float(v.x), half_to_float(v.y), half_to_float(v.z), half_to_float(v.w));
}
DEVICE void store4(float* p, int64_t i, float4 v) {
    p += i;
    if ((size_t)p & 15)
        p[0] = v.x, p[1] = v.y, p[2] = v.z, p[3] = v.w;
    else
        *(float4*)p = v;
}
DEVICE void store4(half* p, int64_t i, float4 v) {
    p += i;
    ushort4 h = make_ushort4(float_to_half(v.x), float_to_half(v.y), float_to_half(v.z), float_to_half(v.w));
    if ((size_t)p & 7)
        p[0].bits = h.x, p[1].bits = h.y, p[2].bits = h.z, p[3].bits = h.w;
    else
        *(ushort4*)p = h;
}

#endif

DEVICE int64_t thread_index() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int64_t thread_count() { return (int64_t)gridDim.x * blockDim.x; }

// Floats of any width, as float.

typedef struct {
    ushort bits;
} bf16;

DEVICE float bf16_to_float(ushort bits) { return __uint_as_float((uint)bits << 16); }
DEVICE ushort float_to_bf16(float value) {
    uint bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float load(GLOBAL const float* p, int64_t i) { return p[i]; }
DEVICE float load(GLOBAL const half* p, int64_t i) { return half_to_float(((GLOBAL const ushort*)p)[i]); }
DEVICE float load(GLOBAL const bf16* p, int64_t i) { return bf16_to_float(p[i].bits); }
DEVICE void store(GLOBAL float* p, int64_t i, float v) { p[i] = v; }
DEVICE void store(GLOBAL half* p, int64_t i, float v) { ((GLOBAL ushort*)p)[i] = float_to_half(v); }
DEVICE void store(GLOBAL bf16* p, int64_t i, float v) { p[i].bits = float_to_bf16(v); }

DEVICE float4 load4(GLOBAL const bf16* p, int64_t i) {
    return make_float4(load(p, i), load(p, i + 1), load(p, i + 2), load(p, i + 3));
}
DEVICE void store4(GLOBAL bf16* p, int64_t i, float4 v) {
    store(p, i, v.x), store(p, i + 1, v.y), store(p, i + 2, v.z), store(p, i + 3, v.w);
}

// sum + the dot product of the four signed bytes of a and b.
DEVICE int dot4(int a, int b, int sum) {
#if defined(HAS_PTX) && HAS_PTX >= 610
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
#endif
    return sum;
}

// Reductions. Every thread of a one-dimensional block calls them, and gets its group's result. A group is `width`
// neighbouring threads, where `width` divides the block. `scratch` is shared, with a slot for each thread.

#ifdef HAS_PTX
DEVICE int shuffle_xor(int value, int mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(mask));
    return value;
}
DEVICE float shuffle_xor(float value, int mask) { return __int_as_float(shuffle_xor(__float_as_int(value), mask)); }

#define GPUCORE_REDUCE_IN_WARPS(type, combine)                                                                         \
    if (blockDim.x % 32 == 0 && (width % 32 == 0 || 32 % width == 0)) {                                                \
        for (int mask = min(width, 32) / 2; mask; mask /= 2) value = combine(value, shuffle_xor(value, mask));         \
        if (width <= 32) return value;                                                                                 \
        if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;                                                  \
        __syncthreads();                                                                                               \
        value = scratch[first / 32];                                                                                   \
        for (int warp = 1; warp < width / 32; warp++) value = combine(value, scratch[first / 32 + warp]);              \
        __syncthreads();                                                                                               \
        return value;                                                                                                  \
    }
#else
#define GPUCORE_REDUCE_IN_WARPS(type, combine)
#endif

#define GPUCORE_REDUCTION(name, type, combine)                                                                         \
    DEVICE type group_##name(type value, int width, LOCAL type* scratch) {                                             \
        if (width == 1) return value;                                                                                  \
        int lane = threadIdx.x % width, first = threadIdx.x - lane;                                                    \
        GPUCORE_REDUCE_IN_WARPS(type, combine)                                                                         \
        scratch[threadIdx.x] = value;                                                                                  \
        __syncthreads();                                                                                               \
        if (lane == 0) {                                                                                               \
            for (int other = 1; other < width; other++) value = combine(value, scratch[first + other]);                \
            scratch[first] = value;                                                                                    \
        }                                                                                                              \
        __syncthreads();                                                                                               \
        value = scratch[first];                                                                                        \
        __syncthreads();                                                                                               \
        return value;                                                                                                  \
    }                                                                                                                  \
    DEVICE type block_##name(type value, LOCAL type* scratch) { return group_##name(value, blockDim.x, scratch); }

#define GPUCORE_ADD(a, b) ((a) + (b))
GPUCORE_REDUCTION(sum, float, GPUCORE_ADD)
GPUCORE_REDUCTION(sum, int, GPUCORE_ADD)
GPUCORE_REDUCTION(max, float, fmaxf)
GPUCORE_REDUCTION(max, int, max)
GPUCORE_REDUCTION(min, float, fminf)
GPUCORE_REDUCTION(min, int, min)

// For kernels made with overlap=True. Both do nothing where kernels cannot overlap.

DEVICE void release_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
