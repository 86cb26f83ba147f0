// out [rows, columns] = a [rows, inner] times b [inner, columns], summed as WIDE.
// A block makes a tile of TALL x TILE, each thread 4 x 4 of it, from slabs 16 deep in shared memory.
// variants: T=float,half,bf16 WIDE=float
#include "elements.cuh"

#define TILE 64
#define TALL (THREADS / 4)
#define DEPTH 16

KERNEL void matmul(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t rows, int64_t inner, int64_t columns) {
    SHARED WIDE slab_a[DEPTH][TALL + 4];
    SHARED WIDE slab_b[DEPTH][TILE];
    int64_t across = (columns + TILE - 1) / TILE, top = blockIdx.x / across * TALL, left = blockIdx.x % across * TILE;
    int down = threadIdx.x / 16 * 4, right = threadIdx.x % 16 * 4;

    WIDE sums[4][4] = {{0}};
    for (int64_t start = 0; start < inner; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += THREADS) {
            int64_t row = top + i / DEPTH, k = start + i % DEPTH;
            if (TALL == TILE || i < TALL * DEPTH)
                slab_a[i % DEPTH][i / DEPTH] = row < rows && k < inner ? get(a, row * inner + k) : 0;
            int64_t column = left + i % TILE;
            k = start + i / TILE;
            slab_b[i / TILE][i % TILE] = column < columns && k < inner ? get(b, k * columns + column) : 0;
        }
        __syncthreads();
#pragma unroll
        for (int k = 0; k < DEPTH; k++)
            for (int i = 0; i < 4; i++)
                for (int j = 0; j < 4; j++) sums[i][j] += slab_a[k][down + i] * slab_b[k][right + j];
        __syncthreads();
    }
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) {
            int64_t row = top + down + i, column = left + right + j;
            if (row < rows && column < columns) put(out, row * columns + column, sums[i][j]);
        }
}
