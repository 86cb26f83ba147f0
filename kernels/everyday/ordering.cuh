// Elements of any type as unsigned keys in NumPy's order: -0 equals 0, and every NaN is the same and the highest.
// An element has BITS. A float has FRACTION bits of fraction; an integer has none, and may be SIGNED.
#pragma once

#if BITS == 8
typedef uint8_t Element;
#elif BITS == 16
typedef uint16_t Element;
#elif BITS == 32
typedef uint32_t Element;
#else
typedef uint64_t Element;
#endif

#if BITS == 64
typedef uint64_t Key;
#else
typedef uint32_t Key;
#endif

#define SIGN ((Key)1 << (BITS - 1))
#define HIGHEST (SIGN | (SIGN - 1))

// With `flip` HIGHEST instead of 0, numbers go in the opposite order. NaN stays the highest.
DEVICE Key key_of(Key bits, Key flip) {
#if FRACTION
    Key size = bits & (SIGN - 1), infinite = SIGN - ((Key)1 << FRACTION);
    return size > infinite ? HIGHEST : (bits & SIGN ? SIGN - size : bits | SIGN) ^ flip;
#else
    return bits ^ (SIGNED ? SIGN : 0) ^ flip;
#endif
}
