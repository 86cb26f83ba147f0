// <cooperative_groups.h>, for a block and for tiles within a warp.

struct thread_block {
    DEVICE static void sync() { __syncthreads(); }
    DEVICE static uint thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
    DEVICE static uint size() { return blockDim.x * blockDim.y * blockDim.z; }
    DEVICE static uint num_threads() { return size(); }
    DEVICE static dim3 thread_index() { return threadIdx; }
    DEVICE static dim3 group_index() { return blockIdx; }
    DEVICE static dim3 group_dim() { return blockDim; }
};

template <uint N, typename Parent = void> struct thread_block_tile {
    DEVICE static uint first() { return __builtin_lane() & -N; }
    DEVICE static uint mask() { return (uint)((1ULL << N) - 1) << first(); }
    DEVICE static void sync() { __syncwarp(mask()); }
    DEVICE static uint thread_rank() { return __builtin_lane() % N; }
    DEVICE static uint size() { return N; }
    DEVICE static uint num_threads() { return N; }
    DEVICE static uint meta_group_rank() { return thread_block::thread_rank() / N; }
    DEVICE static uint meta_group_size() { return (thread_block::size() + N - 1) / N; }
    DEVICE static uint ballot(int vote) { return __ballot_sync(mask(), vote) >> first(); }
    DEVICE static int any(int vote) { return __any_sync(mask(), vote); }
    DEVICE static int all(int vote) { return __all_sync(mask(), vote); }
    template <typename T> DEVICE static T shfl(T value, uint lane) { return __shfl_sync(mask(), value, lane, N); }
    template <typename T> DEVICE static T shfl_up(T value, uint by) { return __shfl_up_sync(mask(), value, by, N); }
    template <typename T> DEVICE static T shfl_down(T value, uint by) { return __shfl_down_sync(mask(), value, by, N); }
    template <typename T> DEVICE static T shfl_xor(T value, uint by) { return __shfl_xor_sync(mask(), value, by, N); }
};

template <typename T> struct plus {
    DEVICE T operator()(T x, T y) const { return x + y; }
};
template <typename T> struct less {
    DEVICE T operator()(T x, T y) const { return y < x ? y : x; }
};
template <typename T> struct greater {
    DEVICE T operator()(T x, T y) const { return x < y ? y : x; }
};

DEVICE thread_block this_thread_block() { return {}; }
template <uint N> DEVICE thread_block_tile<N> tiled_partition(thread_block block) {
    static_assert(N <= 32 && (N & (N - 1)) == 0, "a tile is a power of two, up to 32");
    return {};
}
template <typename Group> DEVICE void sync(Group group) { group.sync(); }
template <uint N, typename T, typename Combine> DEVICE T reduce(thread_block_tile<N> tile, T value, Combine combine) {
    for (uint by = N / 2; by; by /= 2) value = combine(value, tile.shfl_xor(value, by));
    return value;
}
