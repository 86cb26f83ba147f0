// `matmul` for processors, where threads share nothing. Each makes TALL rows of out by one run of columns.
// variants: T=float FORMAT=F32
#include "runs.cuh"

#define TALL 8

KERNEL void matmul_strips(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t rows, int64_t inner,
                          int64_t columns) {
    int64_t strips = (rows + TALL - 1) / TALL, top = thread_index() % strips * TALL,
            left = thread_index() / strips * RUN;
    if (left >= columns) return;
    int count = min(columns - left, (int64_t)RUN);

    Run sums[TALL];
#pragma unroll
    for (int i = 0; i < TALL; i++) sums[i] = no_run();
    for (int64_t k = 0; k < inner; k++) {
        Bytes at = (Bytes)(b + k * columns + left);
        Run run = count == RUN ? ragged_run(FORMAT, at, RUN) : ragged_run(FORMAT, at, count);
#pragma unroll
        for (int i = 0; i < TALL; i++) sums[i] = blend(run, load(a, min(top + i, rows - 1) * inner + k), sums[i], 1);
    }
#pragma unroll
    for (int i = 0; i < TALL; i++) {
        float values[RUN];
        spill(sums[i], values);
        for (int j = 0; j < count && top + i < rows; j++) store(out, (top + i) * columns + left + j, values[j]);
    }
}
