// What the kernels of `linear` share: which rows of up to three weights a share of the work takes, and what follows
// their products. A share is two halves of `size` rows: one after the other, or the same ones of gate and up.
#pragma once
#include "activations.cuh"
#include "dequantize.cuh"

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

DEVICE float activated(float x, int activation) {
    switch (activation) {
    case SILU:
        return x / (1 + expf(-x));
    case GELU:
        return x / 2 * (1 + erff(x * 0.70710678f));
    case GELU_TANH:
        return x / 2 * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case RELU:
        return x < 0 ? 0 : x;
    case TANH:
        return tanhf(x);
    default:
        return x;
    }
}

// Stores the products a and b of row `i` of each half. `line` is where the token's result starts.
DEVICE void store_epilogue(float a, float b, Share share, int i, GLOBAL const float* bias, int activation, int gated,
                           GLOBAL const T* residual, GLOBAL T* out, int64_t line) {
    for (int side = 0; side < 2 - gated; side++) {
        int row = (side ? share.second : share.first) + i, column = share.column + row;
        if (row >= share.rows) return;
        float y = activated((side ? b : a) + (bias ? bias[column] : 0), activation);
        if (gated) y *= b + (bias ? bias[share.rows + column] : 0);
        store(out, line + column, residual ? y + load(residual, line + column) : y);
    }
}
