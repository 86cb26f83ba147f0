// The intrinsics that OpenCL 1.2 lacks.

// Swaps the bits until no other thread got in between.
template <typename T> DEVICE T add_by_swapping(T* p, T value) {
    typedef decltype(__builtin_float_bits(value)) Bits;
    Bits expected, seen = 0;
    do {
        expected = seen;
        seen = __builtin_atomic_cas((Bits*)p, expected, __builtin_float_bits(__builtin_bits_float(expected) + value));
    } while (seen != expected);
    return __builtin_bits_float(seen);
}
DEVICE float __builtin_atomic_add(float* p, float value) { return add_by_swapping(p, value); }
DEVICE double __builtin_atomic_add(double* p, double value) { return add_by_swapping(p, value); }

// NVIDIA's driver takes inline PTX. Elsewhere a block runs in lockstep, and exchanges through shared memory.
#ifdef HAS_PTX
DEVICE uint __builtin_shuffle(uint mask, uint value, uint lane) {
    uint got;
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, %3;" : "=r"(got) : "r"(value), "r"(lane), "r"(mask));
    return got;
}
DEVICE uint __builtin_ballot(uint mask, bool vote) {
    uint votes;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, %2; }"
                 : "=r"(votes)
                 : "r"((uint)vote), "r"(mask));
    return votes;
}
DEVICE uint __builtin_active_lanes() {
    uint lanes;
    asm volatile("activemask.b32 %0;" : "=r"(lanes));
    return lanes;
}
DEVICE void __builtin_sync_warp(uint mask) { asm volatile("bar.warp.sync %0;" ::"r"(mask) : "memory"); }
DEVICE void __builtin_warp_step() { __builtin_sync_warp(__builtin_active_lanes()); }
DEVICE void __builtin_fence() { asm volatile("membar.gl;" ::: "memory"); }
#else
#define HAS_OPENCL_C 1 // `asm` may hold OpenCL C, with the constraint "C"
#endif
