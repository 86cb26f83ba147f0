// How a block stages its TOKENS, and how a warp multiplies a stretch of tiles by them.
#pragma once
#include "ring.cuh"
#if TOKENS == 1
#include "one_token.cuh"
#else
#include "few_tokens.cuh"
#endif

constexpr int MAX_WORKERS = 16;          // the warps of a block that multiply
constexpr int PARTIALS = TOKENS * STRIP; // that a warp leaves for a strip, by token and row
constexpr int PARTIAL_FLOATS = PARTIALS * sizeof(Partial) / sizeof(float);

// Exact for small numbers, in a fraction of an integer division's time.
DEVICE int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

// As `uniform`, for a lane's own value. The compiler would put its work off until after the wait, where it counts.
DEVICE int ahead_of_time(int value) { return __shfl_sync(ALL_LANES, value, lane_index()); }

DEVICE void prefetch_bulk(const void* start, int bytes) {
#if COPY == TMA
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// A thread's share of each token's sum(x * x).
struct Squares {
    float of[TOKENS];
};

// Stages x times the norm's weight. `staged` has one more slab, which takes what is past the end.
template <bool NORMED>
DEVICE Squares stage(const float4* x, const float4* norm, int inputs, Staging how, Staged* staged, int warp,
                     int warps) {
    // A thread has registers for four loads of eight inputs: of some tokens, at some places.
    constexpr int TOGETHER = TOKENS <= 4 ? TOKENS : ceil_div(TOKENS, 2), AT_ONCE = NORMED ? 1 : 4 / TOGETHER;
    int lane = lane_index(), slabs = ceil_div(inputs, SLAB);
    Squares squares = {};
    auto stage_tokens = [&](int first, int first_token) {
        float4 values[AT_ONCE][TOGETHER][2], weights[AT_ONCE][2];
        await_previous_kernel(); // as late as this, so that the addresses are ready by then
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int at = (first + 2 * i * warps) * 32 + 2 * lane;
            UNROLL for (int j = 0; j < 2; j++) {
                UNROLL for (int t = 0; t < TOGETHER && first_token + t < TOKENS; t++) values[i][t][j] =
                    4 * (at + j) < inputs ? (x + (first_token + t) * (inputs / 4) + at)[j] : float4{};
                if (NORMED) weights[i][j] = 4 * (at + j) < inputs ? (norm + at)[j] : float4{};
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int slab = first + 2 * i * warps;
            if ((i == 1 || i == 2) && slab >= slabs) break; // the last two overlap their latencies
            UNROLL for (int t = 0; t < TOGETHER && first_token + t < TOKENS; t++) {
                float4 a = values[i][t][0], b = values[i][t][1];
                if (NORMED) squares.of[first_token + t] += sum_of_squares(a) + sum_of_squares(b);
                if (NORMED) a = a * weights[i][0], b = b * weights[i][1];
                stage_slabs(a, b, how, staged[min(slab + lane / 16, slabs)], first_token + t);
            }
        }
    };
#pragma unroll 1
    for (int first = 2 * warp; first * SLAB < inputs; first += 2 * AT_ONCE * warps) {
        UNROLL for (int token = 0; token < TOKENS; token += TOGETHER) stage_tokens(first, token);
    }
    return squares;
}

// Multiplies a warp's tiles, which start at `column`, and leaves its sums for each strip that they touch.
// `place` is this lane's for the first. As each tile comes, `arrived` gets how many are left, with that one.
template <class F, class Hook>
DEVICE void multiply_tiles(Ring<true> ring, int column, int across, Staged* staged, float* place, Hook arrived) {
    Totals totals;
    ring.bytes = F::BYTES;
#pragma unroll 1
    while (ring.item < ring.count) {
        const uint8_t* tile = ring.front();
        arrived(ring.count - ring.item);
        UNROLL for (int slab = 0; slab < F::SLABS; slab++)
            totals.add(Fragment<F>(tile, slab, lane_index()), staged[column * F::SLABS + slab]);
        ring.pop();

        if (++column == across || ring.item == ring.count) {
            totals.move_to(place);
            column = 0, place += PARTIAL_FLOATS;
        }
    }
}

// The sums that `count` warps left for one row of one token.
DEVICE float add_up(const Partial* partials, int count) {
    Partial sum = {};
    auto add = [&](int first, int end) {
        UNROLL for (int w = first; w < end; w++) sum += w < count ? partials[w * PARTIALS] : Partial{};
    };
    add(0, 4);
    if (count > 4) add(4, MAX_WORKERS);
    return sum_of(sum);
}
