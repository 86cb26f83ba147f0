// What CUDA's compiler needs before it can take portable source as written. docs/kernels.md defines the language.
#pragma once

#define OPTIONAL // marks a pointer parameter that may be None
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

// Storage alone, which spares the compiler the toolkit's headers.
struct half {
    ushort bits;
};
struct bf16 {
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

#include "library/threads.cuh"
#include "library/storage.cuh"
#include "library/reductions.cuh"
