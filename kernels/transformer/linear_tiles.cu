// `linear` for many tokens on a GPU. A block of 256 threads multiplies 128 tokens by 128 rows, from slabs 32 deep that
// it expands to floats in shared memory. Each thread sums 8 x 8 of that, as four squares half a tile apart.
// variants: T=float,half RAGGED=0
// variants: T=float RAGGED=1
#include "linear.cuh"

#define TILE 128
#define HALF 64
#define DEPTH (2 * VEC)

DEVICE void stage(Vec16 vec, LOCAL float* column) {
    float values[VEC];
    spill(vec, values);
#pragma unroll
    for (int i = 0; i < VEC; i++) column[i * TILE] = values[i];
}

DEVICE void take_eight(LOCAL const float* line, float* values) {
    float4 a = *(LOCAL const float4*)line, b = *(LOCAL const float4*)(line + HALF);
    values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
    values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
}

KERNEL MAX_THREADS(256) void linear_tiles(GLOBAL const T* x, int tokens, int width, GLOBAL const void* w0,
                                          OPTIONAL GLOBAL const void* w1, OPTIONAL GLOBAL const void* w2, int rows0,
                                          int rows1, int rows2, int formats, OPTIONAL GLOBAL const float* bias,
                                          int activation, int gated, OPTIONAL GLOBAL const T* residual, GLOBAL T* out,
                                          int columns, OPTIONAL GLOBAL const int* table,
                                          OPTIONAL GLOBAL const float* up_bias) {
    SHARED float slabs[2 * DEPTH * TILE];
    LOCAL float *inputs = slabs, *weights = slabs + DEPTH * TILE;
    int groups = (tokens + TILE - 1) / TILE;
    Group group = group_at(table, blockIdx.x % groups, TILE, tokens);
    int top = group.top;
    if (top >= group.end) return;
    Share share = share_of(blockIdx.x / groups, HALF, gated, rows0, rows1, rows2);

    // A thread stages one vector of a token, and one of a row.
    int mine = threadIdx.x % TILE, deep = threadIdx.x / TILE * VEC;
    int which = gated ? mine / HALF : share.which, format = formats >> 8 * which & 255;
    Bytes matrix = matrix_of(which == 0 ? w0 : which == 1 ? w1 : w2, format, group.expert, share.rows, width);
    Bytes row = row_of(matrix, format, (mine < HALF ? share.first : share.second) + mine % HALF, share.rows, width);
    Bytes token = row_of((Bytes)x, X_FORMAT, top + mine, group.end, width);
    // A warp covers 4 x 8 threads, so that each of its reads is one pass over shared memory.
    int down = (threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8) * 4,
        across = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * 4;

    float sums[8][8] = {{0}};
    for (int start = 0; start < width; start += DEPTH) {
        Vec16 some_inputs = vec_at(X_FORMAT, token, start + deep, width, RAGGED);
        Vec16 some_weights = vec_at(format, row, start + deep, width, RAGGED);
        __syncthreads();
        stage(some_inputs, inputs + deep * TILE + mine);
        stage(some_weights, weights + deep * TILE + mine);
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < DEPTH; k++) {
            float a[8], b[8];
            take_eight(inputs + k * TILE + down, a);
            take_eight(weights + k * TILE + across, b);
#pragma unroll
            for (int i = 0; i < 64; i++) sums[i / 8][i % 8] += a[i / 8] * b[i % 8];
        }
    }

    // Through shared memory, half the tokens at a time, so that neighbouring threads store neighbouring results.
#pragma unroll
    for (int part = 0; part < 2; part++) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float* four = sums[4 * part + i / 2] + i % 2 * 4;
            LOCAL float* place = slabs + (down + i / 2) * TILE + i % 2 * HALF + across;
            *(LOCAL float4*)place = make_float4(four[0], four[1], four[2], four[3]);
        }
        __syncthreads();
        for (int t = threadIdx.x / HALF, i = threadIdx.x % HALF; t < min(HALF, group.end - top - part * HALF); t += 4)
            store_epilogue(slabs[t * TILE + i], slabs[t * TILE + HALF + i], share, i, table != 0, group.expert, bias,
                           up_bias, activation, gated, residual, out, (int64_t)(top + part * HALF + t) * columns);
    }
}
