// The feed of flash_turns.cuh in which each warpgroup copies half of every stage.
//
// The turns are the only barriers. When group 0 has its turn at step j, both have finished with the stage of j - 2, and
// when group 1 has, with that of j - 1: each then copies its share into that stage. Before its turn at j, group 0 waits
// for its share of j, and group 1 for its share of j + 1.
#pragma once
#include "flash.cuh"

static_assert(STAGES >= 3, "too few stages");
static_assert(!INT8, "it widens nothing");

template <class Steps> struct Feed {
    static constexpr int COPIES = 2 * RUNS; // of a stage
    const Steps& steps;
    uint8_t* memory;
    Entries entries, before; // of the next step to fetch, and of the one before that
    int fetched, filling = 0, reading = 0;

    template <class Read>
    METHOD Feed(const Steps& steps, Entries first, uint8_t* memory, int group, Read read_queries)
        : steps(steps), memory(memory), entries(first), before(first), fetched(steps.first) {
#pragma unroll 1
        for (int i = 0; i < STAGES - 2 + group; i++) after_turn();
        read_queries();
        if (group) await_stage<COPIES*(STAGES - 2)>();
    }

    METHOD int stage() const { return reading; }
    METHOD int zero() const { return steps.zero(before); }
    METHOD void before_turn() const { await_stage<COPIES*(STAGES - 3)>(); }
    METHOD void after_turn() {
        copy_if(fetched <= steps.last, 0, KEY, entries, fetched);
        copy_if(fetched > steps.first && fetched - 1 <= steps.last, KEY_BYTES, VALUE, before, fetched - 1);
        before = entries, entries = steps.entries(++fetched), advance(filling);
    }
    METHOD void done() { advance(reading); }

    static METHOD void advance(int& stage) { stage = stage + 1 == STAGES ? 0 : stage + 1; }
    METHOD void copy_if(bool wanted, int offset, Part part, Entries pages, int step) const {
        if (wanted) return steps.copy(memory + filling * STAGE_BYTES + offset, part, pages, step);
        UNROLL for (int i = 0; i < RUNS; i++) commit_rows();
    }
};
