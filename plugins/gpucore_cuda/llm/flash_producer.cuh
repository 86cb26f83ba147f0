// Flash attention's loop for Hopper, after FlashAttention-3. Two warpgroups take turns at the tensor cores, so that
// one's softmax runs beside the other's products (ping-pong), and a third only copies. In a turn a warpgroup starts two
// products: this step's scores, and the last step's weights times its values. So a stage holds this step's keys and
// those values.
#pragma once
#include "flash.cuh"

static_assert(WARPS == 8 && HALVES == 1, "not a shape for two warpgroups");

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
DEVICE void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// One side's place in the ring of stages. Each stage has a barrier for when it is full, and one for when it is free.
struct StageRing {
    uint barriers;
    int stage = 0, phase = 0;

    METHOD uint when_full() const { return barriers + 16 * stage; }
    METHOD uint when_free() const { return when_full() + 8; }
    METHOD void advance() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
    static METHOD void open(uint barrier, int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    }
    static METHOD void await(uint barrier, int phase) {
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(
                barrier),
            "r"(phase)
            : "memory");
    }

    METHOD void begin_filling() const { await(when_free(), phase ^ 1); }
    METHOD void end_filling() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(when_full()) : "memory");
        advance();
    }
    METHOD void begin_reading() const { await(when_full(), phase), show_to_tensor_cores(); }
    METHOD void end_reading() {
        if (!lane_index()) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(when_free()) : "memory");
        advance();
    }
};

template <class Steps> DEVICE void copy_steps(const Steps& steps, Entries entries, uint8_t* memory, StageRing ring) {
    Entries before = entries;
#pragma unroll 1
    for (int step = steps.first; step <= steps.last + 1; step++) {
        Entries next = steps.entries(step + 1);
        uint8_t* to = memory + ring.stage * STAGE_BYTES;
        ring.begin_filling();
        if (step <= steps.last) steps.copy(to, steps.keys, entries, step);
        if (step > steps.first) steps.copy(to + KEY_BYTES, steps.values, before, step - 1);
        ring.end_filling();
        before = entries, entries = next;
    }
    await_rows<0>();
}

// The warps that copy end here.
template <class Steps, class Read>
DEVICE void attend_by_turns(Queries& queries, const Steps& steps, Entries entries, uint8_t* memory, Read read_queries) {
    SHARED uint64_t barriers[STAGES][2];
    StageRing ring{shared_address(barriers)};
    if (threadIdx.x < 2 * STAGES) ring.open(ring.barriers + 8 * threadIdx.x, threadIdx.x % 2 ? WARPS : COPIERS);
    __syncthreads();
    int group = warp_index() / 4;
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        copy_steps(steps, entries, memory, ring);
        asm volatile("exit;");
        __builtin_unreachable();
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    read_queries();
    if (group) give_turn(0);

    float scores[KEYS / 2];
    uint weights[KEYS / 4];
    auto start_mixing = [&] {
        start_product<WIDTH, KEYS, true>(queries.sums, weights, memory + ring.stage * STAGE_BYTES + KEY_BYTES);
    };
    auto take_turn = [&](int step, bool mixes) {
        pin(weights), pin(queries.pairs);
        ring.begin_reading(), await_turn(group);
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = 0;
        start_product<KEYS, WIDTH>(scores, queries.pairs, memory + ring.stage * STAGE_BYTES);
        if (mixes) start_mixing();
        give_turn(1 - group);

        mixes ? await_product<1>(scores) : await_product<0>(scores);
        steps.mask(scores, step, queries.position);
        queries.softmax.weigh(scores);
        pin(scores);
        // Without the branch, ptxas moves the wait for the mixing ahead of the softmax.
        if (mixes && queries.softmax.decayed()) await_product<0>(queries.sums), queries.softmax.rescale(queries.sums);
        if (mixes) await_product<0>(queries.sums);
        ring.end_reading();
        round_weights(weights, scores);
        queries.keep(ring.stage >> 8);
    };
    take_turn(steps.first, false);
#pragma unroll 1
    for (int step = steps.first + 1; step <= steps.last; step++) take_turn(step, true);

    ring.begin_reading(), await_turn(group);
    start_mixing();
    if (!group) give_turn(1);
    await_product<0>(queries.sums);
}
