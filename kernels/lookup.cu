// out [tokens, width] = scale times the rows `ids` of a weight, with a thread for each run.
#include "runs.cuh"

KERNEL void lookup_rows(GLOBAL const int* ids, GLOBAL const void* weight, int format, int ragged, int tokens, int width,
                        float scale, GLOBAL float* out) {
    int runs = (width + RUN - 1) / RUN;
    int64_t token = thread_index() / runs;
    int column = thread_index() % runs * RUN;
    if (token >= tokens) return;
    float values[RUN];
    spill(run_at(format, (Bytes)weight + (int64_t)ids[token] * bytes_of(format, width), column, width, ragged), values);
#pragma unroll
    for (int i = 0; i < RUN; i++)
        if (column + i < width) out[token * width + column + i] = scale * values[i];
}
