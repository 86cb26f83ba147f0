// Shuffles and votes, over warps of 32 on every device.

// Any type, a word at a time.
template <typename T> DEVICE T shuffled(uint mask, T value, uint lane) {
    union {
        T whole;
        uint words[(sizeof(T) + 3) / 4];
    } parts = {value};
#pragma unroll
    for (int i = 0; i < (sizeof(T) + 3) / 4; i++) parts.words[i] = __builtin_shuffle(mask, parts.words[i], lane);
    return parts.whole;
}
DEVICE uint shuffled(uint mask, uint value, uint lane) { return __builtin_shuffle(mask, value, lane); }
DEVICE int shuffled(uint mask, int value, uint lane) { return __builtin_shuffle(mask, (uint)value, lane); }
DEVICE float shuffled(uint mask, float value, uint lane) {
    return __builtin_bits_float(__builtin_shuffle(mask, __builtin_float_bits(value), lane));
}
DEVICE ulong shuffled(uint mask, ulong value, uint lane) {
    return (ulong)shuffled(mask, (uint)(value >> 32), lane) << 32 | shuffled(mask, (uint)value, lane);
}
DEVICE long shuffled(uint mask, long value, uint lane) { return shuffled(mask, (ulong)value, lane); }
DEVICE double shuffled(uint mask, double value, uint lane) {
    return __builtin_bits_float(shuffled(mask, __builtin_float_bits(value), lane));
}

// A lane whose source lies outside its own `width` lanes keeps its value. With xor it may read from earlier ones.
#define SHUFFLE(name, unmasked, source)                                                                                \
    template <typename T> DEVICE T name(uint mask, T value, uint by, uint width = 32) {                                \
        uint lane = __builtin_lane();                                                                                  \
        return shuffled(mask, value, source);                                                                          \
    }                                                                                                                  \
    template <typename T> DEVICE T unmasked(T value, uint by, uint width = 32) {                                       \
        return name(__activemask(), value, by, width);                                                                 \
    }

SHUFFLE(__shfl_sync, __shfl, (lane & -width) | (by & (width - 1)))
SHUFFLE(__shfl_up_sync, __shfl_up, (lane & (width - 1)) >= (by & 31) ? lane - (by & 31) : lane)
SHUFFLE(__shfl_down_sync, __shfl_down, (lane & (width - 1)) + (by & 31) < width ? lane + (by & 31) : lane)
SHUFFLE(__shfl_xor_sync, __shfl_xor, (lane ^ (by & 31)) <= (lane | (width - 1)) ? lane ^ (by & 31) : lane)

DEVICE void __syncwarp(uint mask = 0xffffffff) { __builtin_sync_warp(mask); }
DEVICE uint __activemask() { return __builtin_active_lanes(); }
DEVICE uint __ballot_sync(uint mask, int vote) { return __builtin_ballot(mask, vote != 0); }
DEVICE int __any_sync(uint mask, int vote) { return __ballot_sync(mask, vote) != 0; }
DEVICE int __all_sync(uint mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
DEVICE uint __ballot(int vote) { return __ballot_sync(__activemask(), vote); }
DEVICE int __any(int vote) { return __ballot(vote) != 0; }
DEVICE int __all(int vote) { return __ballot(!vote) == 0; }

template <typename T> DEVICE uint __match_any_sync(uint mask, T value) {
    uint same = 0, here = __ballot_sync(mask, 1);
    for (uint lane = 0; lane < 32; lane++) {
        T other = shuffled(mask, value, lane);
        bool equal = true;
        for (int i = 0; i < sizeof(T) / 4; i++) equal &= ((uint*)&other)[i] == ((uint*)&value)[i];
        same |= (uint)equal << lane;
    }
    return same & here;
}

#define REDUCTION(name, T, combined)                                                                                   \
    DEVICE T name(uint mask, T value) {                                                                                \
        uint here = __ballot_sync(mask, 1);                                                                            \
        T total = shuffled(mask, value, __ffs(here) - 1);                                                              \
        for (uint rest = here & (here - 1); rest; rest &= rest - 1) {                                                  \
            T other = shuffled(mask, value, __ffs(rest) - 1);                                                          \
            total = combined;                                                                                          \
        }                                                                                                              \
        return total;                                                                                                  \
    }

REDUCTION(__reduce_add_sync, uint, total + other)
REDUCTION(__reduce_add_sync, int, (uint)total + other)
REDUCTION(__reduce_min_sync, uint, min(total, other))
REDUCTION(__reduce_min_sync, int, min(total, other))
REDUCTION(__reduce_max_sync, uint, max(total, other))
REDUCTION(__reduce_max_sync, int, max(total, other))
REDUCTION(__reduce_and_sync, uint, total& other)
REDUCTION(__reduce_or_sync, uint, total | other)
REDUCTION(__reduce_xor_sync, uint, total ^ other)

DEVICE int __syncthreads_count(int vote) {
    __shared__ int count;
    atomicExch(&count, 0); // by every thread, since any one may have returned
    __syncthreads();
    if (vote) atomicAdd(&count, 1);
    __syncthreads();
    int all = count;
    __syncthreads();
    return all;
}
DEVICE int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
DEVICE int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
