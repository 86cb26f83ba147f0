// out [tokens, outputs] = activation(x [tokens, INPUTS] times weight [outputs, INPUTS] + bias) + residual, for a few
// tokens, where latency is everything. A block makes 16 x 16 of it, and its WARPS warps share out the inputs. They
// bring their weights into registers while earlier kernels still run. out may be residual.
// If GATED, it makes 16 x 8: its second 8 rows of weights are from `up`, and the first gate them.
// variants: INPUTS=384 WARPS=4 ACTIVATION=IDENTITY,GELU GATED=0
// variants: INPUTS=768 WARPS=8 ACTIVATION=IDENTITY,GELU GATED=0
// variants: INPUTS=768 WARPS=8 ACTIVATION=GELU GATED=1
// variants: INPUTS=1536,3072 WARPS=16 ACTIVATION=IDENTITY GATED=0
// targets: sm_75+
#include "eights.cuh"

constexpr int STEPS = (INPUTS / 32 + WARPS - 1) / WARPS, RESULTS = GATED ? 8 : 16;

KERNEL void MAX_THREADS(WARPS * 32)
    few_rows(const half* x, EARLY const half* weight, EARLY const half* up, OPTIONAL const float* bias,
             OPTIONAL const half* residual, half* out, int tokens, int outputs) {
    SHARED float partial[WARPS][16][16];
    release_next_kernel();
    int g = lane_index() / 4, t = lane_index() % 4, warp = warp_index(), top = blockIdx.y * 16,
        left = blockIdx.x * RESULTS;
    auto fetch = [&](const half* matrix, int64_t row, int step) {
        int input = (step * WARPS + warp) * 32;
        bool inside = INPUTS % (32 * WARPS) == 0 || input < INPUTS;
        return inside ? *(const uint4*)(matrix + row * INPUTS + input + 8 * t) : uint4{};
    };

    uint4 weights[STEPS][2], rows[STEPS][2];
    UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int h = 0; h < 2; h++) weights[step][h] =
        fetch(GATED && h ? up : weight, left + g + 8 * h % RESULTS, step);
    if (bias && !warp) prefetch(bias + left + lane_index() % RESULTS);
    await_previous_kernel();
    UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int h = 0; h < 2; h++) rows[step][h] =
        fetch(x, min(top + g + 8 * h, tokens - 1), step);

    // Each of the first 128 threads finishes two neighbouring results.
    int row = threadIdx.x / 8, column = threadIdx.x % 8 * 2;
    int64_t at = (int64_t)(top + row) * outputs + left + column;
    bool finishes = row < min(16, tokens - top) && column < RESULTS;
    float2 total = finishes && bias ? *(const float2*)(bias + left + column) : float2{};
    uint carried = finishes && residual ? *(const uint*)(residual + at) : 0;

    UNROLL for (int side = 0; side < 2; side++) {
        float sums[4] = {};
        UNROLL for (int step = 0; step < STEPS; step++)
            multiply_32(sums, rows[step][0], rows[step][1], weights[step][side]);
        UNROLL for (int h = 0; h < 2; h++) *
            (float2*)&partial[warp][g + 8 * h][8 * side + 2 * t] = {sums[2 * h], sums[2 * h + 1]};
    }
    __syncthreads();
    if (!finishes) return;
    UNROLL for (int other = 0; other < WARPS; other++) total.x += partial[other][row][column],
        total.y += partial[other][row][column + 1];
    total = {activated<ACTIVATION>(total.x), activated<ACTIVATION>(total.y)};
    if (GATED) {
        float2 gated = bias ? *(const float2*)(bias + outputs + left + column) : float2{};
        UNROLL for (int other = 0; other < WARPS; other++) gated.x += partial[other][row][column + 8],
            gated.y += partial[other][row][column + 9];
        total.x *= gated.x, total.y *= gated.y;
    }
    *(uint*)(out + at) = pair_of(total.x + pair_member(carried, 0), total.y + pair_member(carried, 1));
}
