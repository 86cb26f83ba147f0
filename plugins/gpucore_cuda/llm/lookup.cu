// Rows of a prepared weight, exactly. The grid is [tokens, inputs / 1024], with a thread for each run of 32 inputs.
// targets: sm_75+
// variants: FORMAT=Q4_K
#include "tiles.cuh"

using F = FORMAT;

KERNEL void lookup(const int* ids, const uint8_t* tiles, int rows, int inputs, float scale, float* out) {
    SHARED float values[32][33];
    int first = blockIdx.y * 1024, slab = first / SLAB + threadIdx.x / 4, across = ceil_div(inputs, SLAB * F::SLABS);
    release_next_kernel();
    load_codebook<F>();
    __syncwarp();
    await_previous_kernel();
    int id = ids[blockIdx.x], row = min(max(id, 0), rows - 1);
    if (row != id) scale = NAN;
    float row_scale = ((const float*)(tiles + (int64_t)ceil_div(rows, STRIP) * across * F::BYTES))[row];
    if (slab * SLAB < inputs) {
        const uint8_t* tile = tiles + ((int64_t)(row / STRIP) * across + slab / F::SLABS) * F::BYTES;
        auto read = [&](int slab) {
            Fragment<F> fragment(tile, slab, row % 8 * 4 + threadIdx.x % 4);
            UNROLL for (int i = 0; i < 32; i++) values[threadIdx.x][i] =
                row & 8 ? fragment.exact(1, i) : fragment.exact(0, i);
        };
        slab % F::SLABS ? read(1) : read(0);
    }
    __syncwarp();
    UNROLL for (int run = 0; run < 32; run++) {
        int input = first + run * 32 + threadIdx.x;
        if (input < inputs) out[(int64_t)blockIdx.x * inputs + input] = values[run][threadIdx.x] * row_scale * scale;
    }
}
