// The feed of flash_turns.cuh in which a third warpgroup does all the copying, and hands most of its registers to the
// other two. That is an eighth faster, where they can do with 240 each.
#pragma once
#include "flash.cuh"

constexpr int COPIERS_REGISTERS = INT8 ? 40 : 24, OTHERS_REGISTERS = INT8 ? 232 : 240; // widening needs more
constexpr bool EACH_LANE_READS = INT8; // from a stage: its scales. Otherwise only the tensor cores do.
constexpr int READERS = EACH_LANE_READS ? THREADS : WARPS;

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
        if (INT8) // the copies have come, and been widened
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(when_full()) : "memory");
        else
            asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(when_full()) : "memory");
        advance();
    }
    METHOD void begin_reading() const { await(when_full(), phase), show_to_tensor_cores(); }
    METHOD void end_reading() {
        if (EACH_LANE_READS || !lane_index())
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(when_free()) : "memory");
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
#if INT8
        steps.copy_scales(ring.stage, entries, step), steps.copy(to, KEY, entries, step);
        steps.copy(to + KEY_BYTES, VALUE, before, step - 1);
        await_rows<RUNS>(), widen_step(memory, ring.stage, KEY);
        await_rows<0>(), widen_step(memory, ring.stage, VALUE);
#else
        if (step <= steps.last) steps.copy(to, KEY, entries, step);
        if (step > steps.first) steps.copy(to + KEY_BYTES, VALUE, before, step - 1);
#endif
        ring.end_filling();
        before = entries, entries = next;
    }
    await_rows<0>();
}

template <class Steps> struct Feed {
    StageRing ring;

    // The warps that copy end here.
    template <class Read>
    METHOD Feed(const Steps& steps, Entries entries, uint8_t* memory, int group, Read read_queries) {
        SHARED uint64_t barriers[STAGES][2];
        ring.barriers = shared_address(barriers);
        if (threadIdx.x < 2 * STAGES) ring.open(ring.barriers + 8 * threadIdx.x, threadIdx.x % 2 ? READERS : COPIERS);
        __syncthreads();
        if (group == 2) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPIERS_REGISTERS));
            copy_steps(steps, entries, memory, ring);
            asm volatile("exit;");
            __builtin_unreachable();
        }
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(OTHERS_REGISTERS));
        read_queries();
    }

    METHOD int stage() const { return ring.stage; }
    METHOD int zero() const { return ring.stage >> 8; }
    METHOD void before_turn() const { ring.begin_reading(); }
    METHOD void after_turn() const {}
    METHOD void done() { ring.end_reading(); }
};
