// `matmul` for processors, where threads share nothing. Each makes TALL rows of out by one vector of columns.
// variants: T=float FORMAT=FLOAT32
#include "dequantize.cuh"

#define TALL 8

KERNEL void matmul_strips(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t rows, int64_t inner,
                          int64_t columns) {
    int64_t strips = (rows + TALL - 1) / TALL, top = thread_index() % strips * TALL,
            left = thread_index() / strips * VEC;
    if (left >= columns) return;
    int count = min(columns - left, (int64_t)VEC);

    Vec16 sums[TALL];
#pragma unroll
    for (int i = 0; i < TALL; i++) sums[i] = zero_vec();
    for (int64_t k = 0; k < inner; k++) {
        Bytes at = (Bytes)(b + k * columns + left);
        Vec16 vec = count == VEC ? ragged_vec(FORMAT, at, VEC) : ragged_vec(FORMAT, at, count);
#pragma unroll
        for (int i = 0; i < TALL; i++) sums[i] = blend(vec, load(a, min(top + i, rows - 1) * inner + k), sums[i], 1);
    }
#pragma unroll
    for (int i = 0; i < TALL; i++) {
        float values[VEC];
        spill(sums[i], values);
        for (int j = 0; j < count && top + i < rows; j++) store(out, (top + i) * columns + left + j, values[j]);
    }
}
