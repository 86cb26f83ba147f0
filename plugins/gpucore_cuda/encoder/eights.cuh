// Eight neighbouring columns of a row: 16 bytes as float16, which is the most that a lane moves at once.
#pragma once
#include "../llm/epilogue.cuh"

// x times the normal distribution function, whose tail is 2 to a fitted polynomial. It is within 5e-7 of the exact
// value, in a third of the instructions that erff takes.
DEVICE float gelu(float x) {
    float a = fabsf(x);
    float power =
        -1.0000376f +
        a * (-1.1507878f + a * (-0.45999249f + a * (-0.051827352f + a * (0.0070845492f - a * 0.00047330872f))));
    return fmaxf(x, 0) - a * exp2_fast(power);
}

template <int KIND> DEVICE float activated(float x) { return KIND == GELU ? gelu(x) : activate(x, KIND); }

struct Eight {
    float values[8] = {-0.f, -0.f, -0.f, -0.f,
                       -0.f, -0.f, -0.f, -0.f}; // adding to -0, unlike to 0, compiles to nothing

    METHOD float& operator[](int i) { return values[i]; }

    METHOD Eight& add(uint4 halves) {
        UNROLL for (int i = 0; i < 8; i++) values[i] += pair_member((&halves.x)[i / 2], i % 2);
        return *this;
    }
    // These two add nothing for a null `from`.
    METHOD Eight& add(const half* from, int64_t at) { return add(from ? *(const uint4*)(from + at) : uint4{}); }
    METHOD Eight& add(const float* from, int64_t at) {
        UNROLL for (int i = 0; i < 8; i += 4) {
            float4 four = from ? *(const float4*)(from + at + i) : float4{};
            values[i] += four.x, values[i + 1] += four.y, values[i + 2] += four.z, values[i + 3] += four.w;
        }
        return *this;
    }

    template <int KIND> METHOD Eight& activate() {
        UNROLL for (int i = 0; i < 8; i++) values[i] = activated<KIND>(values[i]);
        return *this;
    }

    METHOD void store(half* to, int64_t at) const {
        const float* v = values;
        *(uint4*)(to + at) = {pair_of(v[0], v[1]), pair_of(v[2], v[3]), pair_of(v[4], v[5]), pair_of(v[6], v[7])};
    }
};

// sums[16, 8] += the products of 32 columns. Lane 4g + t brings columns 8t to 8t + 7 of three rows: g and g + 8 of the
// left matrix, and g of the right. That is not the order that mma expects, but a sum does not mind.
DEVICE void multiply_32(float* sums, uint4 upper, uint4 lower, uint4 right) {
    uint first[] = {upper.x, lower.x, upper.y, lower.y}, second[] = {upper.z, lower.z, upper.w, lower.w};
    mma(sums, first, right.x, right.y);
    mma(sums, second, right.z, right.w);
}

// Starts `p` on its way to the L2 cache. Unlike a load, it is safe while an earlier kernel may still write there.
DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
