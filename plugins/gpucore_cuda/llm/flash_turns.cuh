// Flash attention's loop for Hopper. Two warpgroups take turns at the tensor cores, so that one's softmax runs beside
// the other's products (FlashAttention-3's ping-pong). In a turn a warpgroup starts two products: this step's scores,
// and the last step's weights times its values. So a stage holds this step's keys and those values.
//
// The turns are the only barriers. When group 0 has its turn at step j, both have finished with the stage of j - 2, and
// when group 1 has, with that of j - 1: each then copies its share into that stage. Before its turn at j, group 0 waits
// for its share of j, and group 1 for its share of j + 1.
#pragma once
#include "flash.cuh"

static_assert(WARPS == 8 && STAGES >= 3 && HALVES == 1, "not a shape for two warpgroups");
constexpr int COPIES = 2 * RUNS; // of a stage

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEVICE void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

template <class Steps, class Read>
DEVICE void attend_by_turns(Queries& queries, const Steps& steps, Entries entries, uint8_t* memory, Read read_queries) {
    int group = warp_index() / 4, fetched = steps.first, filling = 0, stage = 0;
    Entries before = entries;
    auto advance = [](int& stage) { stage = stage + 1 == STAGES ? 0 : stage + 1; };
    auto copy_if = [&](bool wanted, int offset, const half* cache, Entries entries, int step) {
        if (wanted)
            steps.copy(memory + filling * STAGE_BYTES + offset, cache, entries, step);
        else
            UNROLL for (int i = 0; i < RUNS; i++) commit_rows();
    };
    auto fetch = [&] {
        copy_if(fetched <= steps.last, 0, steps.keys, entries, fetched);
        copy_if(fetched > steps.first && fetched - 1 <= steps.last, KEY_BYTES, steps.values, before, fetched - 1);
        before = entries, entries = steps.entries(++fetched), advance(filling);
    };
#pragma unroll 1
    for (int i = 0; i < STAGES - 2 + group; i++) fetch();
    read_queries();
    if (group) await_stage<COPIES*(STAGES - 2)>(), give_turn(0);

    float scores[KEYS / 2];
    uint weights[KEYS / 4];
    auto begin_turn = [&] { await_stage<COPIES*(STAGES - 3)>(), await_turn(group); };
    auto start_mixing = [&] {
        start_product<WIDTH, KEYS, true>(queries.sums, weights, memory + stage * STAGE_BYTES + KEY_BYTES);
    };
    auto take_turn = [&](int step, bool mixes) {
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = 0;
        pin(scores), pin(weights), pin(queries.pairs);
        begin_turn();
        start_product<KEYS, WIDTH>(scores, queries.pairs, memory + stage * STAGE_BYTES);
        if (mixes) start_mixing();
        give_turn(1 - group);
        fetch(), advance(stage);

        mixes ? await_product<1>(scores) : await_product<0>(scores);
        steps.mask(scores, step, queries.position);
        queries.softmax.weigh(scores);
        pin(scores);
        if (mixes) await_product<0>(queries.sums), queries.softmax.rescale(queries.sums);
        round_weights(weights, scores);
        queries.keep(steps.zero(before));
    };
    take_turn(steps.first, false);
#pragma unroll 1
    for (int step = steps.first + 1; step <= steps.last; step++) take_turn(step, true);

    begin_turn();
    start_mixing();
    if (!group) give_turn(1);
    await_product<0>(queries.sums);
}
