// Flash attention's loop for Hopper. Two warpgroups take turns at the tensor cores, so that one's softmax runs beside
// the other's products (FlashAttention-3's ping-pong). In a turn a warpgroup starts two products: this step's scores,
// and the last step's weights times its values. So a stage holds this step's keys and those values. A `Feed` fills
// them.
#pragma once
#include "flash.cuh"
#if PRODUCER
#include "flash_producer.cuh"
#else
#include "flash_shares.cuh"
#endif

static_assert(WARPS == 8 && HALVES == 1, "not a shape for two warpgroups");

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEVICE void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

template <class Steps, class Read>
DEVICE void attend_by_turns(Queries& queries, const Steps& steps, Entries entries, uint8_t* memory, Read read_queries) {
    int group = warp_index() / 4;
    Feed<Steps> feed(steps, entries, memory, group, read_queries);
    if (group) give_turn(0);

    float scores[KEYS / 2];
    uint weights[KEYS / 4];
    auto start_mixing = [&] {
        start_product<WIDTH, KEYS, true>(queries.sums, weights, memory + feed.stage() * STAGE_BYTES + KEY_BYTES);
    };
    auto take_turn = [&](int step, bool mixes) {
        pin(weights), pin(queries.pairs);
        feed.before_turn(), await_turn(group);
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = 0;
        start_product<KEYS, WIDTH>(scores, queries.pairs, memory + feed.stage() * STAGE_BYTES);
        if (mixes) start_mixing();
        give_turn(1 - group), feed.after_turn();

        mixes ? await_product<1>(scores) : await_product<0>(scores);
        finish_scores(scores, queries, steps, step, feed.stage());
        // Without the branch, ptxas moves the wait for the mixing ahead of the search for the largest score.
        if (mixes && queries.softmax.decayed()) await_product<0>(queries.sums), queries.softmax.rescale(queries.sums);
        if (mixes) await_product<0>(queries.sums);
        // Both products have ended, so the rounding can fill the gaps between the exponentials.
        queries.keep(feed.zero());
        weigh(weights, scores, queries, feed.stage());
        feed.done();
    };
    take_turn(steps.first, false);
#pragma unroll 1
    for (int step = steps.first + 1; step <= steps.last; step++) take_turn(step, true);

    feed.before_turn(), await_turn(group);
    start_mixing();
    if (!group) give_turn(1);
    await_product<0>(queries.sums);
}
