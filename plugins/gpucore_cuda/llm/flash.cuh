// Flash attention's loop: a block's queries go through their keys and values, a step of KEYS at a time, which is copied
// into one of the STAGES of shared memory ahead of its use.
#pragma once
#include "flash_scales.cuh"
#include "products.cuh"
#include "softmax.cuh"

// The largest heads fill more registers than a thread has, so two warps each take half of their elements.
constexpr int HALVES = ROOM > 256 ? 2 : 1, WIDTH = ROOM / HALVES;
constexpr int THREADS = 32 * WARPS, KEY_BYTES = KEYS * ROOM * 2, STAGE_BYTES = 2 * KEY_BYTES;

// With a PRODUCER, the block has a further warpgroup that only copies; see flash_producer.cuh.
#ifndef PRODUCER
#define PRODUCER 0
#endif
constexpr int COPIERS = PRODUCER ? 128 : THREADS, BLOCK = PRODUCER ? THREADS + COPIERS : THREADS;

// A step's keys lie in RUNS pages.
constexpr int RUN = KEYS < PAGE ? KEYS : PAGE, RUNS = KEYS / RUN;
struct Entries {
    int pages[RUNS];
};

enum Part { KEY, VALUE };

#if INT8
using WidenedRun = WidenedRows<RUN, COPIERS, KEYS>;

// Finishes this thread's share of a step's keys or values in an int8 cache, once it has come.
DEVICE void widen_step(uint8_t* memory, int stage, Part part) {
    int key = threadIdx.x % COPIERS;
    if (part == KEY && key < KEYS) scales_in(stage).finish(key);
    UNROLL for (int i = 0; i < RUNS; i++) WidenedRun().widen(memory + stage * STAGE_BYTES + part * KEY_BYTES +
                                                             i * RUN * 128);
}
#endif

// A lane's share of two queries, eight rows apart.
struct Queries {
    uint pairs[WIDTH / 4];
    int position[2];
    float sums[WIDTH / 2] = {};
    Softmax softmax;

    // ptxas 13.0 may reuse the registers of a wgmma operand that no turn of a loop changes, so xor them with a zero.
    METHOD void keep(int zero) { UNROLL for (int i = 0; i < (WGMMA ? WIDTH / 4 : 0); i++) pairs[i] ^= zero; }
};

// The steps that a block takes through one KV head of a sequence: from `first` to `last`, `stride` apart.
struct Steps {
    const CACHED *keys, *values;
    const float* scales;
    const int* table;
    int cache_pages, kv_head, kv_heads;
    int earliest, latest, window; // the positions of the block's queries, and how many keys each sees
    int first, last, stride;

    METHOD Entries entries(int step) const {
        Entries found;
        UNROLL for (int i = 0; i < RUNS; i++) found.pages[i] =
            __ldcg(table + min((uint)step * KEYS / PAGE + i, (uint)latest / PAGE));
        return found;
    }
    METHOD int64_t slot(int entry, int step) const {
        return cache_slot(nearest_page(entry, cache_pages), kv_head, kv_heads, (uint)step * KEYS % PAGE);
    }
    // It counts as RUNS copies.
    METHOD void copy(uint8_t* to, Part part, Entries entries, int step) const {
        UNROLL for (int i = 0; i < RUNS; i++) {
            const CACHED* from = (part == KEY ? keys : values) + slot(entries.pages[i], step) * SIZE;
#if INT8
            WidenedRun().copy(to + i * RUN * 128, from); // codes past the end are finite, and get no weight
#else
            copy_rows<RUN, COPIERS, ROOM, KEYS>(to + i * RUN * 128, from, latest + 1 - step * KEYS - i * RUN);
#endif
        }
    }
    // It is part of the next copy.
    METHOD void copy_scales(int stage, Entries entries, int step) const {
        int key = threadIdx.x % COPIERS;
        int64_t first = slot(key < RUN ? entries.pages[0] : entries.pages[RUNS - 1], step);
        if (key < KEYS) scales_in(stage).copy(key, scales + 2 * (first + key % RUN), step * KEYS + key <= latest);
    }
    // The compiler cannot tell that this is zero.
    METHOD int zero(Entries entries) const { return nearest_page(entries.pages[0], cache_pages) >> 31; }

    METHOD void mask(float (&scores)[KEYS / 2], int step, const int (&position)[2]) const {
        if (step * KEYS + KEYS - 1 <= earliest && latest - step * KEYS < window) return;
        UNROLL for (int i = 0; i < KEYS / 2; i++) {
            uint age = position[i / 2 % 2] - (step * KEYS + i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
            if (age >= window) scores[i] = -INFINITY;
        }
    }
};

// Turns the products of the queries and a stage's keys into scores, and lets the softmax see them.
template <class Steps>
DEVICE void finish_scores(float (&scores)[KEYS / 2], Queries& queries, const Steps& steps, int step, int stage) {
    if constexpr (INT8) scales_in(stage).apply(scores);
    steps.mask(scores, step, queries.position);
    queries.softmax.include(scores);
}

// Turns those into the weights of the stage's values.
DEVICE void weigh(uint (&weights)[KEYS / 4], float (&scores)[KEYS / 2], Queries& queries, int stage) {
    queries.softmax.weigh(scores, [&](int i) { return INT8 ? scales_in(stage).inverse(i) : 1; });
    round_weights(weights, scores);
}

// wgmma reads shared memory by another path than the one that the copies took.
DEVICE void show_to_tensor_cores() {
#if WGMMA && __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
template <int PENDING> DEVICE void await_stage() { await_rows<PENDING>(), show_to_tensor_cores(); }

// Each of two warps has the scores over its half of the elements, and gets those over all.
DEVICE void add_other_half(float (&scores)[KEYS / 2], float4* exchange) {
    UNROLL for (int i = 0; i < KEYS / 8; i++)
        exchange[i * THREADS + threadIdx.x] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    __syncthreads();
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
        float4 other = exchange[i * THREADS + (threadIdx.x + THREADS / 2) % THREADS];
        scores[4 * i] += other.x, scores[4 * i + 1] += other.y, scores[4 * i + 2] += other.z,
            scores[4 * i + 3] += other.w;
    }
}

// All warps take each step together. `entries` are the first step's. The first copy starts ahead of `read_queries`.
template <class Steps, class Read>
DEVICE void attend_in_step(Queries& queries, const Steps& steps, Entries entries, uint8_t* memory, Read read_queries) {
    auto fetch = [&](int step, int stage) {
#if INT8
        steps.copy_scales(stage, entries, step);
#endif
        steps.copy(memory + stage * STAGE_BYTES, KEY, entries, step);
        steps.copy(memory + stage * STAGE_BYTES + KEY_BYTES, VALUE, entries, step);
        entries = steps.entries(step + steps.stride);
    };
    if (STAGES > 1) fetch(steps.first, 0);
    read_queries();
    const uint8_t* my_half = memory + (HALVES > 1 ? warp_index() / (WARPS / 2) * (KEY_BYTES / 2) : 0);
    for (int step = steps.first, stage = 0; step <= steps.last; step += steps.stride, stage ^= STAGES > 1) {
        if (STAGES == 1) __syncthreads(), fetch(step, 0);
        await_rows<0>();
#if INT8
        widen_step(memory, stage, KEY), widen_step(memory, stage, VALUE);
#endif
        show_to_tensor_cores();
        __syncthreads();
        queries.keep(steps.zero(entries));
        float scores[KEYS / 2] = {};
        multiply<KEYS, WIDTH>(scores, queries.pairs, my_half + stage * STAGE_BYTES, [&] {
            if (STAGES > 1 && step + steps.stride <= steps.last) fetch(step + steps.stride, stage ^ 1);
        });
        if (HALVES > 1) add_other_half(scores, (float4*)(memory + STAGES * STAGE_BYTES));
        finish_scores(scores, queries, steps, step, stage);
        uint weights[KEYS / 4];
        weigh(weights, scores, queries, stage);
        queries.softmax.rescale(queries.sums);
        multiply<WIDTH, KEYS, true>(queries.sums, weights, my_half + stage * STAGE_BYTES + KEY_BYTES, [] {});
    }
}
