// How a block stages its TOKENS, and how a warp multiplies a stretch of tiles by them.
#pragma once
#include "cluster.cuh"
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

// Tells warps that fetch early, once, that the kernel ahead has ended. Without TMA they have nothing to wait for.
struct PdlFlag {
    uint barrier;
#if COPY == TMA
    METHOD void init() const { asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory"); }
    METHOD void signal() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier)); }
    METHOD bool signaled() const {
        uint done;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(barrier));
        return done;
    }
#else
    METHOD void init() const {}
    METHOD void signal() const {}
    METHOD bool signaled() const { return true; }
#endif
};

// Every block needs all of x, and for several tokens the L2 cache is slow to send it. So a cluster shares them out.
constexpr int OWN_TOKENS = TOKENS / CLUSTER;
DEVICE int first_own_token() { return blockIdx.x % CLUSTER * OWN_TOKENS; }

// A thread's share of sum(x * x), for each of its block's own tokens.
struct Squares {
    float of[OWN_TOKENS];
};

// Stages x times the norm's weight. `staged` has one more slab, which takes what is past the end.
template <bool NORMED>
DEVICE Squares stage(const float4* x, const float4* norm, int inputs, Staging how, Staged* staged, int warp,
                     int warps) {
    constexpr int AT_ONCE = NORMED || OWN_TOKENS > 4 ? 1 : 4 / OWN_TOKENS; // as far as the registers go
    int lane = lane_index(), slabs = ceil_div(inputs, SLAB);
    x += first_own_token() * (inputs / 4);
    Squares squares = {};
#pragma unroll 1
    for (int first = 2 * warp; first * SLAB < inputs; first += 2 * AT_ONCE * warps) {
        float4 values[AT_ONCE][OWN_TOKENS][2], weights[AT_ONCE][2];
        await_previous_kernel(); // as late as this, so that the addresses are ready by then
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int at = (first + 2 * i * warps) * 32 + 2 * lane;
            UNROLL for (int j = 0; j < 2; j++) {
                UNROLL for (int token = 0; token < OWN_TOKENS; token++) values[i][token][j] =
                    4 * (at + j) < inputs ? (x + token * (inputs / 4) + at)[j] : float4{};
                if (NORMED) weights[i][j] = 4 * (at + j) < inputs ? (norm + at)[j] : float4{};
            }
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int slab = first + 2 * i * warps;
            // The last two overlap their latencies, except in a cluster, which counts what is stored.
            if (i && (i < 3 || CLUSTER > 1) && slab >= slabs) break;
            UNROLL for (int token = 0; token < OWN_TOKENS; token++) {
                float4 a = values[i][token][0], b = values[i][token][1];
                if (NORMED) squares.of[token] += sum_of_squares(a) + sum_of_squares(b);
                if (NORMED) a = a * weights[i][0], b = b * weights[i][1];
                stage_slabs(a, b, how, staged[min(slab + lane / 16, slabs)], first_own_token() + token);
            }
        }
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
