// What the delta net's kernels share. Keys and values have SIZE elements, of which a lane usually holds four.
#pragma once
#include "transformer/delta_net.cuh"
#include "window.cuh"

constexpr int SIZE = 128, GROUP = HEADS / KEY_HEADS; // the heads that share a key head
constexpr int64_t HEAD_FLOATS = SIZE * SIZE;
constexpr float QUERY_SCALE = 0.08838834765f; // the root of 1 / SIZE
static_assert(KEY_SIZE == SIZE && VALUE_SIZE == SIZE, "a warp holds a head");

DEVICE int head_of(int key_head, int member) {
    return TILED ? member * KEY_HEADS + key_head : key_head * GROUP + member;
}

DEVICE float fast_logistic(float x) {
    x = 1 + exp2_fast(-LOG2_E * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float4 silu(float4 v) {
    return v * make_float4(fast_logistic(v.x), fast_logistic(v.y), fast_logistic(v.z), fast_logistic(v.w));
}

// As `warp_sum` of each. Shuffles keep their order, so one sum after another would wait for every one of them.
template <int STEP, int COUNT> DEVICE void warp_sums(float* values) {
    UNROLL for (int mask = 16; mask >= STEP; mask /= 2) {
        UNROLL for (int i = 0; i < COUNT; i++) values[i] += shuffle_xor(values[i], mask);
    }
}

// A warp brings each of some vectors to unit length.
template <int COUNT> DEVICE void normalize(float4* vectors) {
    float squares[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) squares[i] = sum_of_squares(vectors[i]);
    warp_sums<1, COUNT>(squares);
    UNROLL for (int i = 0; i < COUNT; i++) vectors[i] = vectors[i] * unit_scale(squares[i]);
}

// The first token from `first` on that may have a target, or else the run's end. A warp looks at 512 at a time.
DEVICE int next_saving(const Sequences& pass, int first, int end) {
    for (; first < end; first += 512) {
        int found = end;
        UNROLL for (int i = 15; i >= 0; i--) {
            int token = first + 32 * i + lane_index();
            if (token < end && pass.targets[token] >= 0) found = token;
        }
        if ((found = warp_least(found)) < end) return found;
    }
    return end;
}

// A warp saves 128 channels of a sequence's history at each of its targets. No other may still read them.
DEVICE void save_history(const float* x, float* history, const Sequences& pass, int sequence, int first_channel) {
    int channel = first_channel + 4 * lane_index();
    Run run = pass.run(sequence);
    Window window;
    window.load(history + channel, CHANNELS, pass.source(sequence));
    int next = run.first; // the token that the window takes next
    for (int token = next_saving(pass, next, run.end); token < run.end; token = next_saving(pass, next, run.end)) {
        for (next = max(next, token - (TAPS - 2)); next <= token; next++)
            window.push(pass.real(next) ? load_vector(x + (int64_t)next * INPUTS + channel) : zero_vector());
        if (pass.target(token) >= 0) window.save(history + channel, CHANNELS, pass.target(token));
    }
}
