// What the delta net's kernels share. Keys and values have SIZE elements, of which a lane usually holds four.
#pragma once
#include "transformer/delta_net.cuh"
#include "window.cuh"

constexpr int SIZE = 128, GROUP = HEADS / KEY_HEADS; // the heads that share a key head
constexpr int64_t HEAD_FLOATS = SIZE * SIZE;
static_assert(KEY_SIZE == SIZE && VALUE_SIZE == SIZE, "a warp holds a head");

DEVICE int head_of(int key_head, int member) {
    return TILED ? member * KEY_HEADS + key_head : key_head * GROUP + member;
}

DEVICE float fast_logistic(float x) { return __fdividef(1, 1 + exp2_fast(-LOG2_E * x)); }
DEVICE float4 silu(float4 v) {
    return v * make_float4(fast_logistic(v.x), fast_logistic(v.y), fast_logistic(v.z), fast_logistic(v.w));
}

// For a warp, as is the next.
DEVICE float4 unit_length(float4 v) { return v * unit_scale(warp_sum(sum_of_squares(v))); }

// A head's result, from what it recalled for a query of unit length.
DEVICE float4 norm_and_gate(float4 recalled, float4 weight, float epsilon, float4 gate) {
    recalled = recalled * 0.08838834765f; // the root of 1 / SIZE
    return recalled * weight * silu(gate) * rsqrtf(warp_sum(sum_of_squares(recalled)) / SIZE + epsilon);
}

// A warp saves 128 channels of a sequence's history at each of its targets. No other may still read them.
DEVICE void save_history(const float* x, float* history, const Sequences& pass, int sequence, int first_channel) {
    int lane = lane_index(), channel = first_channel + 4 * lane;
    Run run = pass.run(sequence);
    Window window;
    window.load(history + channel, CHANNELS, pass.source(sequence));
    int next = run.first; // the token that the window takes next
    for (int first = run.first; first < run.end; first += 32) {
        int target = first + lane < run.end ? pass.target(first + lane) : -1;
        for (uint saving = __ballot_sync(ALL_LANES, target >= 0); saving; saving &= saving - 1) {
            int owner = __ffs(saving) - 1, end = first + owner + 1;
            for (next = max(next, end - (TAPS - 1)); next < end; next++)
                window.push(pass.real(next) ? load_vector(x + (int64_t)next * INPUTS + channel) : zero_vector());
            window.save(history + channel, CHANNELS, __shfl_sync(ALL_LANES, target, owner));
        }
    }
}
