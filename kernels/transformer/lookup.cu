// out [tokens, width] = scale times the rows `ids` of a weight, or NaN for an id of no row. A thread takes a run.
#include "runs.cuh"

KERNEL void lookup_rows(GLOBAL const int* ids, GLOBAL const void* weight, int rows, int format, int ragged, int tokens,
                        int width, float scale, GLOBAL float* out) {
    int runs = (width + RUN - 1) / RUN;
    int64_t token = thread_index() / runs;
    int column = thread_index() % runs * RUN;
    if (token >= tokens) return;
    float values[RUN];
    int64_t id = ids[token];
    bool known = id >= 0 && id < rows;
    spill(known ? run_at(format, (Bytes)weight + id * bytes_of(format, width), column, width, ragged) : no_run(),
          values);
#pragma unroll
    for (int i = 0; i < RUN; i++)
        if (column + i < width) out[token * width + column + i] = known ? scale * values[i] : NAN;
}
