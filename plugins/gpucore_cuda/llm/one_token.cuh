// The arithmetic of matvec.cuh for one token.
//
// A run is the 32 neighbouring inputs of a lane's Fragment.
// Tensor cores multiply the bare codes, as bytes, by x as 16-bit integers with a scale for each run. Two columns of
// the product take the low and high bytes of one run alone, so that its sums land in the lane that holds its scales.
// For float weights, one column takes the run as float16.
#pragma once
#include "tiles.cuh"

// A slab of x in shared memory.
struct Staged {
    uint4 parts[4][4];   // by part and run. Low and high bytes of each half of a run, or float16 of each quarter
    float2 groups[2][4]; // by group and run: the inputs' sum, and the scale of the parts
};

struct Staging {
    bool quantized, whole_runs;
};

template <class F> DEVICE Staging staging_for() { return {F::QUANTIZED, F::GROUPS == 1}; }

// A warp stages two slabs, of which each lane has eight inputs.
DEVICE void stage_slabs(float4 a, float4 b, Staging how, Staged& staged, int /* token */) {
    int run = lane_index() / 4 % 4, quarter = lane_index() % 4;
    float sum = warp_sum<2>(sum_of(a) + sum_of(b)), other = shuffle_xor(sum, 2);
    Headroom room(warp_max<4>(fmaxf(magnitude(a), magnitude(b))));
    if (how.quantized) {
        // The sum's lowest bits are the rounded integer plus 128, which carries so that both bytes can be signed.
        auto digits = [&](float x) { return __float_as_uint(fmaf(x, room.gain / 2, 0x1.8p23f + 128)); };
        auto low_and_high = [&](float4 v) {
            uint even = __byte_perm(digits(v.x), digits(v.z), 0x5140);
            uint odd = __byte_perm(digits(v.y), digits(v.w), 0x5140);
            return uint2{__byte_perm(even, odd, 0x5410) ^ 0x80808080, __byte_perm(even, odd, 0x7632)};
        };
        uint2 first = low_and_high(a), second = low_and_high(b);
        ((uint2*)&staged.parts[quarter / 2 * 2][run])[quarter % 2] = {first.x, second.x};
        ((uint2*)&staged.parts[quarter / 2 * 2 + 1][run])[quarter % 2] = {first.y, second.y};
        room.inverse *= 0x1p-23f; // so that a code counts as it does in float16
    } else {
        a = a * room.gain, b = b * room.gain;
        staged.parts[quarter][run] = {pair_of(a.x, a.y), pair_of(a.z, a.w), pair_of(b.x, b.y), pair_of(b.z, b.w)};
    }
    if (quarter % 2 == 0) staged.groups[quarter / 2][run] = {how.whole_runs ? sum + other : sum, room.inverse};
}

// Adds to `totals` the products of this lane's run in its two rows. `b` stays zero in lanes that feed no column.
template <class F>
DEVICE void multiply_slab(float (&totals)[2], const Fragment<F>& weights, const Staged& x, uint4 (&b)[2]) {
    int run = lane_index() % 4, column = lane_index() / 4;
    uint a[8];
    if constexpr (F::QUANTIZED) {
        int sums[F::GROUPS][4] = {};
        UNROLL for (int side = 0; side < 2; side++) {
            UNROLL for (int i = 0; i < 8; i++) a[i] = weights.codes(i % 2, 4 * side + i / 2);
            if (column / 2 == run) b[side] = x.parts[2 * side + column % 2][run];
            mma(sums[side % F::GROUPS], a, b[side].x, b[side].y),
                mma(sums[side % F::GROUPS], a + 4, b[side].z, b[side].w);
        }
        UNROLL for (int group = 0; group < F::GROUPS; group++) {
            float2 inputs = x.groups[group][run];
            UNROLL for (int row = 0; row < 2; row++) {
                float sum = (sums[group][2 * row] + 256 * sums[group][2 * row + 1]) * inputs.y;
                if (F::ZERO) sum -= F::ZERO * 0x1p-24f * inputs.x;
                totals[row] += sum * weights.row_scale(group, row);
                if (F::HAS_ADDEND) totals[row] += inputs.x * pair_member(weights.addend(group), row);
            }
        }
    } else {
        float sums[4] = {};
        UNROLL for (int quarter = 0; quarter < 4; quarter++) {
            UNROLL for (int i = 0; i < 8; i++) a[i] = weights.bare(i % 2, 4 * quarter + i / 2);
            uint4& part = b[quarter % 2];
            if (column == 2 * run) part = x.parts[quarter][run];
            mma(sums, a, part.x, part.y), mma(sums, a + 4, part.z, part.w);
        }
        UNROLL for (int row = 0; row < 2; row++) totals[row] += sums[2 * row] * x.groups[0][run].y;
    }
}

using Partial = float2; // the sums of two lanes, which a warp has no time to add

// A warp's sums for a strip.
struct Totals {
    float rows[2] = {};
    uint4 b[2] = {};

    template <class F> METHOD void add(const Fragment<F>& weights, const Staged& x) {
        multiply_slab(rows, weights, x, b);
    }

    // This lane's first float among the strip's Partials.
    static METHOD int place() { return lane_index() / 4 * 2 + lane_index() % 4 / 2 * STRIP + lane_index() % 2; }

    METHOD void move_to(float* place) {
        bool lower = lane_index() % 4 / 2;
        *place = (lower ? rows[1] : rows[0]) + shuffle_xor(lower ? rows[0] : rows[1], 2);
        rows[0] = rows[1] = 0;
    }
};

DEVICE void operator+=(float2& a, float2 b) { a.x += b.x, a.y += b.y; }
DEVICE float sum_of(float2 v) { return v.x + v.y; }
