// out [tokens, width] = scale times the rows `ids` of a weight, or NaN for an id of no row. A thread takes a vector.
// Of a weight in pieces, each launch has the rows from `first` on. Only the first writes NaN, which the others replace.
#include "dequantize.cuh"

KERNEL void lookup_rows(GLOBAL const int* ids, GLOBAL const void* weight, int first, int rows, int format, int ragged,
                        int tokens, int width, float scale, GLOBAL float* out) {
    int vecs = (width + VEC - 1) / VEC;
    int64_t token = thread_index() / vecs;
    int column = thread_index() % vecs * VEC;
    if (token >= tokens) return;
    float values[VEC];
    int64_t id = (int64_t)ids[token] - first;
    bool known = id >= 0 && id < rows;
    if (first && !known) return;
    spill(known ? vec_at(format, (Bytes)weight + id * bytes_of(format, width), column, width, ragged) : zero_vec(),
          values);
#pragma unroll
    for (int i = 0; i < VEC; i++)
        if (column + i < width) out[token * width + column + i] = known ? scale * values[i] : NAN;
}
