// The epilogue of `linear`: bias, activation, gating and residual.
#pragma once
#include "activations.cuh"
#include "warp.cuh"

static __device__ __noinline__ float rare_activation(float x, int kind) {
    return kind == GELU ? x / 2 * (1 + erff(x * 0.70710678f)) : kind == TANH ? tanhf(x) : x < 0 ? 0 : x;
}

DEVICE float activate(float x, int kind) {
    if (kind == IDENTITY) return x;
    static_assert(SILU < GELU_TANH && GELU > GELU_TANH && RELU > GELU_TANH && TANH > GELU_TANH);
    if (kind > GELU_TANH) return rare_activation(x, kind);
    float slope = kind == SILU ? 1 : 1.5957691f + 0.07135482f * x * x;
    return __fdividef(x, 1 + __expf(-slope * x));
}

// What an expert makes of its gate and up products.
DEVICE float apply_gate(float gate, float up, int kind) {
    if (kind != CLAMPED_SWIGLU) return activate(gate, kind) * up;
    auto at_most = [](float x, float limit) { return x > limit ? limit : x; }; // fminf would hide a NaN
    gate = at_most(gate, SWIGLU_LIMIT), up = -at_most(-at_most(up, SWIGLU_LIMIT), SWIGLU_LIMIT);
    return __fdividef(gate, 1 + __expf(-SWIGLU_SLOPE * gate)) * (up + 1);
}

// For one column of the result.
struct Epilogue {
    int activation;
    bool gated;
    float bias = 0, up_bias = 0;

    METHOD Epilogue(const float* biases, int activation, bool gated, int column, int width, bool exists)
        : activation(activation), gated(gated) {
        if (biases && exists) bias = biases[column], up_bias = gated ? biases[column + width] : 0;
    }

    METHOD float operator()(float product, float up, float residual) const {
        return activate(product + bias, activation) * (gated ? up + up_bias : 1) + residual;
    }
};
