// What the kernels of `linear` share: which rows of up to three weights a share of the work takes, and what follows
// their products. A share is two halves of `size` rows: one after the other, or the same ones of gate and up.
#pragma once
#include "activations.cuh"
#include "dequantize.cuh"
#include "token_groups.cuh"

#define X_FORMAT (sizeof(T) == 4 ? FLOAT32 : FLOAT16)

// As linear_portable.py passes them.
#define LINEAR_PARAMETERS                                                                                              \
    GLOBAL const T *x, int tokens, int width, GLOBAL const void *w0, OPTIONAL GLOBAL const void *w1,                   \
        OPTIONAL GLOBAL const void *w2, int rows0, int rows1, int rows2, OPTIONAL GLOBAL const float *bias,            \
        int activation, int gated, OPTIONAL GLOBAL const T *residual, GLOBAL T *out, int columns,                      \
        OPTIONAL GLOBAL const int *table, OPTIONAL GLOBAL const float *up_bias, int first_expert, int experts,         \
        int top_k

typedef struct {
    int which;         // weight, of the first half
    int rows;          // of that weight
    int first, second; // the rows at which the halves start
    int column;        // of that weight's first row, in the result
} Share;

DEVICE Share share_of(int index, int size, int gated, int rows0, int rows1, int rows2) {
    int span = gated ? size : 2 * size, shares0 = (rows0 + span - 1) / span, shares1 = (rows1 + span - 1) / span;
    Share share;
    share.which = gated ? 0 : (index >= shares0) + (index >= shares0 + shares1);
    share.rows = share.which == 0 ? rows0 : share.which == 1 ? rows1 : rows2;
    share.column = share.which == 0 ? 0 : share.which == 1 ? rows0 : rows0 + rows1;
    share.first = (index - (share.which == 0 ? 0 : share.which == 1 ? shares0 : shares0 + shares1)) * span;
    share.second = gated ? share.first : share.first + size;
    return share;
}

// Rows past the end repeat the last one, and are never stored.
DEVICE Bytes row_of(Bytes matrix, int format, int row, int rows, int width) {
    return matrix + (uint64_t)(uint)min(row, rows - 1) * bytes_of(format, width);
}

// And so do tokens past the end of their group.
DEVICE Bytes token_of(GLOBAL const T* x, Group group, int token, int width) {
    return (Bytes)(x + (uint64_t)(uint)(group.source + min(token, group.end - group.top - 1)) * (uint)width);
}

DEVICE Bytes matrix_of(GLOBAL const void* stack, int format, int expert, int rows, int width) {
    return (Bytes)stack + (uint64_t)(uint)expert * (uint)rows * bytes_of(format, width);
}

DEVICE float activated(float x, int activation) {
    switch (activation) {
    case SILU:
        return x / (1 + expf(-x));
    case GELU:
        return x / 2 * (1 + erff(x * 0.70710678f));
    case GELU_TANH: // as a sigmoid, since some tanhf never reach -1, which leaves a shut gate ajar
        return x / (1 + expf(-1.5957691f * (x + 0.044715f * x * x * x)));
    case RELU:
        return x < 0 ? 0 : x;
    case TANH:
        return tanhf(x);
    default:
        return x;
    }
}

DEVICE float gating(float gate, float up, int activation) {
    if (activation != CLAMPED_SWIGLU) return activated(gate, activation) * up;
    gate = gate > SWIGLU_LIMIT ? SWIGLU_LIMIT : gate;
    up = up > SWIGLU_LIMIT ? SWIGLU_LIMIT : up < -SWIGLU_LIMIT ? -SWIGLU_LIMIT : up;
    return gate / (1 + expf(-SWIGLU_SLOPE * gate)) * (up + 1);
}

// The products of row `i` of each half, after their bias and activation. Gating leaves only the first.
DEVICE float2 finished(float a, float b, Share share, int i, int expert, GLOBAL const float* bias,
                       GLOBAL const float* up_bias, int activation, int gated) {
    int start = expert * share.rows + share.column;
    int first = start + min(share.first + i, share.rows - 1), second = start + min(share.second + i, share.rows - 1);
    if (bias) a += bias[first];
    if (!gated) return make_float2(activated(a, activation), activated(bias ? b + bias[second] : b, activation));
    if (up_bias) b += up_bias[first];
    return make_float2(gating(a, b, activation), 0);
}

// In these two, `line` is where the token's result starts.
DEVICE float2 residuals_of(Share share, int i, int gated, GLOBAL const T* residual, int64_t line) {
    float2 both = make_float2(0, 0);
    line += share.column + i;
    if (residual && share.first + i < share.rows) both.x = load(residual, line + share.first);
    if (residual && !gated && share.second + i < share.rows) both.y = load(residual, line + share.second);
    return both;
}

DEVICE void store_sums(float2 results, float2 residuals, Share share, int i, int gated, GLOBAL T* out, int64_t line) {
    line += share.column + i;
    if (share.first + i < share.rows) store(out, line + share.first, results.x + residuals.x);
    if (!gated && share.second + i < share.rows) store(out, line + share.second, results.y + residuals.y);
}

// Runs MULTIPLY(format of the first half, format of the second) with constants, of which a GPU makes far better code.
#define WITH_CONSTANT_FORMATS(MULTIPLY)                                                                                \
    if (FORMAT1 != FORMAT0 && gated)                                                                                   \
        MULTIPLY(FORMAT0, FORMAT1);                                                                                    \
    else if (FORMAT1 != FORMAT0 && share.which == 1)                                                                   \
        MULTIPLY(FORMAT1, FORMAT1);                                                                                    \
    else if (FORMAT2 != FORMAT0 && share.which == 2)                                                                   \
        MULTIPLY(FORMAT2, FORMAT2);                                                                                    \
    else                                                                                                               \
        MULTIPLY(FORMAT0, FORMAT0)
