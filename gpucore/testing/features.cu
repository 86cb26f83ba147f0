// One small use of each claimed feature, chosen by a macro. Every thread of one block of 32 writes 6 to its element of
// `out`, computed from `two`, which the compiler cannot see.

__global__ void feature(float* out, float two) {
    float result;
#if defined(USE_FP64)
    double tiny = two * 0x1p-40; // lost in float32
    result = (float)((1 + tiny - 1) * 0x3p40);
#elif defined(USE_FP16) && !defined(__CUDACC_VER_MAJOR__) // not NVIDIA's compiler
    half x = two;
    result = x * x + x;
#elif defined(USE_FP16)
    asm("{.reg .f16 x; cvt.rn.f16.f32 x, %1; fma.rn.f16 x, x, x, x; cvt.f32.f16 %0, x;}" : "=f"(result) : "f"(two));
#elif defined(USE_BF16)
    unsigned short x = __float_as_uint(two) >> 16;
    asm("fma.rn.bf16 %0, %0, %0, %0;" : "+h"(x));
    result = __uint_as_float((unsigned)x << 16);
#elif defined(USE_TENSOR_CORES)
    float d[8] = {two, two, two, two, two, two, two, two}; // plus a sum of four products of ones
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%8}, {%8,%8},"
        "{%0,%1,%2,%3,%4,%5,%6,%7};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "r"(0x3C003C00));
    result = d[0];
#elif defined(USE_ASYNC_COPY)
    __shared__ float staged[32];
    out[threadIdx.x] = two;
    __syncthreads();
    unsigned target = __cvta_generic_to_shared(staged + threadIdx.x);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" ::"r"(target), "l"(out + threadIdx.x)
                 : "memory");
    result = 3 * staged[threadIdx.x];
#else
    __shared__ float staged[32];
    staged[threadIdx.x] = two + threadIdx.x;
    __syncthreads();
    result = 3 * (staged[31 - threadIdx.x] - (31 - threadIdx.x));
#endif
    out[threadIdx.x] = result;
}
