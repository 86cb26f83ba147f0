// How a warp multiplies a stretch of tiles by each of a few TOKENS.
//
// A run is the 32 neighbouring inputs of a lane's Fragment.
// Tensor cores multiply the bare codes, as bytes, by x as 16-bit integers with a scale for each run. Two columns of
// the product take the low and high bytes of one run alone, so that its sums land in the lane that holds its scales.
// For float weights, one column takes the run as float16.
#pragma once
#include "ring.cuh"
#include "tiles.cuh"

constexpr int MAX_WORKERS = 16;          // the warps of a block that multiply
constexpr int PARTIALS = TOKENS * STRIP; // float2s that a warp leaves for a strip, by token and row

// Exact for small numbers, in a fraction of an integer division's time.
DEVICE int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// As `uniform`, for a lane's own value. The compiler would put its work off until after the wait, where it counts.
DEVICE int ahead_of_time(int value) { return __shfl_sync(ALL_LANES, value, lane_index()); }

DEVICE void prefetch_bulk(const void* start, int bytes) {
#if COPY == TMA
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// A slab of one token in shared memory. They are kept as [slabs][TOKENS].
struct Staged {
    uint4 parts[4][4];   // by part and run. Low and high bytes of each half of a run, or float16 of each quarter
    float2 groups[2][4]; // by group and run: the inputs' sum, and the scale of the parts
};

struct Staging {
    bool quantized, whole_runs;
};

template <class F> DEVICE Staging staging_for() { return {F::QUANTIZED, F::GROUPS == 1}; }

// A warp stages two slabs, of which each lane has eight inputs.
DEVICE void stage_slabs(float4 a, float4 b, Staging how, Staged& staged) {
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

// A thread's share of each token's sum(x * x).
struct Squares {
    float of[TOKENS];
};

// Stages x times the norm's weight.
template <bool NORMED>
DEVICE Squares stage(const float4* x, const float4* norm, int inputs, Staging how, Staged* staged, int warp,
                     int warps) {
    constexpr int AT_ONCE = NORMED ? 1 : TOKENS <= 4 ? 4 / TOKENS : 1; // as far as the registers go
    int lane = lane_index(), slabs = ceil_div(inputs, SLAB);
    Squares squares = {};
#pragma unroll 1
    for (int first = 2 * warp; first * SLAB < inputs; first += 2 * AT_ONCE * warps) {
        float4 values[AT_ONCE][TOKENS][2], weights[AT_ONCE][2];
        await_previous_kernel(); // as late as this, so that the addresses are ready by then
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int at = (first + 2 * i * warps) * 32 + 2 * lane;
            UNROLL for (int j = 0; j < 2; j++) {
                UNROLL for (int token = 0; token < TOKENS; token++) values[i][token][j] =
                    4 * (at + j) < inputs ? (x + token * (inputs / 4) + at)[j] : float4{};
                if (NORMED) weights[i][j] = 4 * (at + j) < inputs ? (norm + at)[j] : float4{};
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int slab = first + 2 * i * warps;
            if ((i == 1 || i == 2) && slab >= slabs) break; // the last two overlap their latencies
            UNROLL for (int token = 0; token < TOKENS; token++) {
                float4 a = values[i][token][0], b = values[i][token][1];
                if (NORMED)
                    squares.of[token] += sum_of_squares(a) + sum_of_squares(b), a = a * weights[i][0],
                                                                                b = b * weights[i][1];
                // One more slab takes what is past the end.
                stage_slabs(a, b, how, staged[min(slab + lane / 16, slabs) * TOKENS + token]);
            }
        }
    }
    return squares;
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

// This lane's place among the sums that a warp leaves for a strip.
DEVICE int place_in_partials() { return lane_index() / 4 * 2 + lane_index() % 4 / 2 * STRIP + lane_index() % 2; }

// Multiplies a warp's tiles, which start at `column`, and leaves two sums a row for each strip that they touch.
// `partials` is this lane's place for the first. As each tile comes, `arrived` gets how many are left, with that one.
template <class F, class Hook>
DEVICE void multiply_tiles(Ring<true> ring, int column, int across, const Staged* staged, float* partials,
                           Hook arrived) {
    int lane = lane_index(), run = lane % 4;
    float totals[TOKENS][2] = {};
    uint4 b[2] = {};
    ring.bytes = F::BYTES;
#pragma unroll 1
    while (ring.item < ring.count) {
        const uint8_t* tile = ring.front();
        arrived(ring.count - ring.item);
        UNROLL for (int slab = 0; slab < F::SLABS; slab++) {
            Fragment<F> weights(tile, slab, lane);
            UNROLL for (int token = 0; token < TOKENS; token++)
                multiply_slab(totals[token], weights, staged[(column * F::SLABS + slab) * TOKENS + token], b);
        }
        ring.pop();

        if (++column == across || ring.item == ring.count) {
            UNROLL for (int token = 0; token < TOKENS; token++) {
                float (&rows)[2] = totals[token];
                partials[2 * STRIP * token] =
                    (run / 2 ? rows[1] : rows[0]) + shuffle_xor(run / 2 ? rows[0] : rows[1], 2);
                rows[0] = rows[1] = 0;
            }
            column = 0, partials += 2 * PARTIALS;
        }
    }
}

// The sums that `count` warps left for one row.
DEVICE float add_up(const float2* partials, int count) {
    float2 sum = {};
    auto add = [&](int first, int end) {
        UNROLL for (int w = first; w < end; w++) {
            float2 part = w < count ? partials[w * PARTIALS] : float2{};
            sum.x += part.x, sum.y += part.y;
        }
    };
    add(0, 4);
    if (count > 4) add(4, MAX_WORKERS);
    return sum.x + sum.y;
}
