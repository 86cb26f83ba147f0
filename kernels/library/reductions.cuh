// CUDA's compiler reads this file too.
//
// Reductions. Every thread of a one-dimensional block calls them, and gets its group's result. A group is `width`
// neighbouring threads, where `width` divides the block. `scratch` is shared, with a slot for each thread.

#if WARP == 32
DEVICE int shuffle_xor(int value, int mask) {
#ifdef HAS_PTX
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(mask));
    return value;
#else
    return __shfl_xor_sync(0xffffffff, value, mask);
#endif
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

#define GPUCORE_REDUCTION(in_group, in_block, type, combine)                                                           \
    DEVICE type in_group(type value, int width, type* scratch) {                                                       \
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
    DEVICE type in_block(type value, type* scratch) { return in_group(value, blockDim.x, scratch); }

#define GPUCORE_ADD(a, b) ((a) + (b))
GPUCORE_REDUCTION(group_sum, block_sum, float, GPUCORE_ADD)
GPUCORE_REDUCTION(group_sum, block_sum, int, GPUCORE_ADD)
GPUCORE_REDUCTION(group_max, block_max, float, fmaxf)
GPUCORE_REDUCTION(group_max, block_max, int, max)
GPUCORE_REDUCTION(group_min, block_min, float, fminf)
GPUCORE_REDUCTION(group_min, block_min, int, min)
