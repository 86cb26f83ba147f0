// A causal convolution of TAPS taps, for four neighbouring channels.
#pragma once
#include "transformer/sequences.cuh"
#include "warp.cuh"

DEVICE float4 load_vector(const float* from) { return *(const float4*)from; }
DEVICE float4 zero_vector() { return make_float4(0, 0, 0, 0); }

// The pointers that its methods take are at its first channel.
struct Window {
    float4 taps[TAPS], past[TAPS - 1];

    METHOD void load_taps(const float* from, int channels) {
        UNROLL for (int i = 0; i < TAPS; i++) taps[i] = load_vector(from + i * channels);
    }
    METHOD void load(const float* history, int channels, int64_t slot) {
        UNROLL for (int i = 0; i < TAPS - 1; i++) past[i] =
            slot < 0 ? zero_vector() : load_vector(history + (slot * (TAPS - 1) + i) * channels);
    }
    METHOD void save(float* history, int channels, int64_t slot) const {
        UNROLL for (int i = 0; i < TAPS - 1; i++) * (float4*)(history + (slot * (TAPS - 1) + i) * channels) = past[i];
    }

    // The result for the next input.
    METHOD float4 mix(float4 input) const {
        float4 sum = taps[0] * past[0];
        UNROLL for (int i = 1; i < TAPS - 1; i++) sum = sum + taps[i] * past[i];
        return sum + taps[TAPS - 1] * input;
    }
    METHOD void push(float4 input) {
        UNROLL for (int i = 1; i < TAPS - 1; i++) past[i - 1] = past[i];
        past[TAPS - 2] = input;
    }
};
