// What the kernels of `linear` share: which rows of up to three weights a share of the work takes, and what follows
// their products. A share is two halves of `size` rows: one after the other, or the same ones of gate and up.
#pragma once
#include "activations.cuh"
#include "dequantize.cuh"
#include "token_groups.cuh"

#define X_FORMAT (sizeof(T) == 4 ? FLOAT32 : FLOAT16)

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

// Stores the products a and b of row `i` of each half. `line` is where the token's result starts.
// In a stack, the up projection has a bias of its own. Otherwise that follows the gate's.
DEVICE void store_epilogue(float a, float b, Share share, int i, int stacked, int expert, GLOBAL const float* bias,
                           GLOBAL const float* up_bias, int activation, int gated, GLOBAL const T* residual,
                           GLOBAL T* out, int64_t line) {
    for (int side = 0; side < 2 - gated; side++) {
        int row = (side ? share.second : share.first) + i, column = share.column + row;
        if (row >= share.rows) return;
        int at = expert * share.rows + column;
        float y = (side ? b : a) + (bias ? bias[at] : 0);
        if (gated)
            y = gating(y, b + (up_bias ? up_bias[at] : bias && !stacked ? bias[share.rows + at] : 0), activation);
        else
            y = activated(y, activation);
        store(out, line + column, residual ? y + load(residual, line + column) : y);
    }
}
