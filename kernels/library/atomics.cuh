// Atomics. Those for a block, or for the system, are the same as those for the device.

#define AS(name, intrinsic, T, Bits)                                                                                   \
    DEVICE T name(volatile T* p, T value) { return __builtin_atomic_##intrinsic((Bits*)p, (Bits)value); }
#define BY_BITS(name, intrinsic)                                                                                       \
    AS(name, intrinsic, int, uint)                                                                                     \
    AS(name, intrinsic, uint, uint) AS(name, intrinsic, long, ulong) AS(name, intrinsic, ulong, ulong)
#define BY_ORDER(name, intrinsic)                                                                                      \
    AS(name, intrinsic, int, int)                                                                                      \
    AS(name, intrinsic, uint, uint) AS(name, intrinsic, long, long) AS(name, intrinsic, ulong, ulong)
#define SWAPPING(name, T, Bits)                                                                                        \
    DEVICE T name(volatile T* p, T expected, T value) {                                                                \
        return __builtin_atomic_cas((Bits*)p, (Bits)expected, (Bits)value);                                            \
    }
#define SCOPED(name, block, system)                                                                                    \
    template <typename T, typename V> DEVICE T block(T* p, V value) { return name(p, value); }                         \
    template <typename T, typename V> DEVICE T system(T* p, V value) { return name(p, value); }

BY_BITS(atomicAdd, add)
BY_BITS(atomicAnd, and)
BY_BITS(atomicOr, or)
BY_BITS(atomicXor, xor)
BY_BITS(atomicExch, exchange)
BY_ORDER(atomicMin, min)
BY_ORDER(atomicMax, max)
AS(atomicAdd, add, float, float)
AS(atomicAdd, add, double, double)
SWAPPING(atomicCAS_block, int, uint)
SWAPPING(atomicCAS_block, uint, uint)
SWAPPING(atomicCAS_block, ulong, ulong)
SWAPPING(atomicCAS_system, int, uint)
SWAPPING(atomicCAS_system, uint, uint)
SWAPPING(atomicCAS_system, ulong, ulong)
SWAPPING(atomicCAS, int, uint)
SWAPPING(atomicCAS, uint, uint)
SWAPPING(atomicCAS, long, ulong)
SWAPPING(atomicCAS, ulong, ulong)
SCOPED(atomicAdd, atomicAdd_block, atomicAdd_system)
SCOPED(atomicSub, atomicSub_block, atomicSub_system)
SCOPED(atomicAnd, atomicAnd_block, atomicAnd_system)
SCOPED(atomicOr, atomicOr_block, atomicOr_system)
SCOPED(atomicXor, atomicXor_block, atomicXor_system)
SCOPED(atomicExch, atomicExch_block, atomicExch_system)
SCOPED(atomicMin, atomicMin_block, atomicMin_system)
SCOPED(atomicMax, atomicMax_block, atomicMax_system)

DEVICE int atomicSub(volatile int* p, int value) { return atomicAdd(p, -(uint)value); }
DEVICE uint atomicSub(volatile uint* p, uint value) { return atomicAdd(p, -value); }
DEVICE float atomicExch(volatile float* p, float value) {
    return __uint_as_float(atomicExch((uint*)p, __float_as_uint(value)));
}

// Swaps in `next`, which is made of `old`, until no other thread got in between.
#define UPDATE(word, next)                                                                                             \
    uint old, seen = 0;                                                                                                \
    do {                                                                                                               \
        old = seen;                                                                                                    \
        seen = atomicCAS(word, old, next);                                                                             \
    } while (seen != old)

DEVICE uint atomicInc(volatile uint* p, uint most) {
    UPDATE(p, old >= most ? 0 : old + 1);
    return old;
}
DEVICE uint atomicDec(volatile uint* p, uint most) {
    UPDATE(p, old == 0 || old > most ? most : old - 1);
    return old;
}

// Sixteen bits are changed within their aligned word.
DEVICE ushort atomicCAS(volatile ushort* p, ushort expected, ushort value) {
    uint shift = (size_t)p & 2 ? 16 : 0;
    UPDATE((uint*)(p - shift / 16), (ushort)(old >> shift) == expected ? old ^ (uint)(expected ^ value) << shift : old);
    return old >> shift;
}
template <typename T> DEVICE T add_narrow(T* p, T value) {
    T old, seen = {};
    do {
        old = seen;
        seen.bits = atomicCAS((ushort*)p, old.bits, (old + value).bits);
    } while (seen.bits != old.bits);
    return old;
}
DEVICE half atomicAdd(half* p, half value) { return add_narrow(p, value); }
DEVICE half2 atomicAdd(half2* p, half2 value) { return {atomicAdd(&p->x, value.x), atomicAdd(&p->y, value.y)}; }
DEVICE bf16 atomicAdd(bf16* p, bf16 value) { return add_narrow(p, value); }
