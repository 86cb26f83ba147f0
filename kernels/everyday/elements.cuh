// `get` and `put` for elements of any type. Narrow floats pass as float, and every other type as itself.
#pragma once

#define ELEMENT(type)                                                                                                  \
    DEVICE type get(GLOBAL const type* p, int64_t i) { return p[i]; }                                                  \
    DEVICE void put(GLOBAL type* p, int64_t i, type value) { p[i] = value; }
#define NARROW_ELEMENT(type)                                                                                           \
    DEVICE float get(GLOBAL const type* p, int64_t i) { return load(p, i); }                                           \
    DEVICE void put(GLOBAL type* p, int64_t i, float value) { store(p, i, value); }

ELEMENT(int8_t)
ELEMENT(int16_t)
ELEMENT(int32_t)
ELEMENT(int64_t)
ELEMENT(uint8_t)
ELEMENT(uint16_t)
ELEMENT(uint32_t)
ELEMENT(uint64_t)
ELEMENT(float)
NARROW_ELEMENT(half)
NARROW_ELEMENT(bf16)
ELEMENT(double)

#ifndef THREADS
#define THREADS 256
#endif

// Each of a block's THREADS takes four of the n elements, so that it has four loads in flight.
#define FOR_FOUR(k, i, n)                                                                                              \
    _Pragma("unroll") for (int64_t k = 0, i = (int64_t)blockIdx.x * (4 * THREADS) + threadIdx.x; k < 4;                \
                           k++, i += THREADS) if (i < n)
