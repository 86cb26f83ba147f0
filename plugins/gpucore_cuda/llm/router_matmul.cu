// A router's logits for many tokens, on tensor cores. Each factor is split into a high and a low TF32 part, and three
// products of those are as good as float32 (3xTF32).
//
// A block takes 16 * DOWN tokens and 8 * ACROSS rows, and its warps divide the inputs, 16 at a time. A dot product does
// not mind the order of its terms, so a lane's four come straight from memory. The grid is [rows, tokens], in blocks.
// A gate has blocks of its own, so that each block has one norm.
// targets: sm_80+
// variants: DOWN=1 ACROSS=1 WARPS=16 NORMED=1
#include "router.cuh"

constexpr int TOKENS = 16 * DOWN, ROWS = 8 * ACROSS;

struct Split {
    uint high[4], low[4];

    METHOD Split() {}
    METHOD Split(float4 values) {
        UNROLL for (int i = 0; i < 4; i++) {
            float value = (&values.x)[i];
            high[i] = __float_as_uint(value) & 0xffffe000, low[i] = __float_as_uint(value - __uint_as_float(high[i]));
        }
    }
};

// As `mma`, over eight inputs, of which a lane holds two: for tokens g and g + 8, and for row g.
DEVICE void mma_tf32(float* sums, const uint* upper, const uint* lower, const uint* row) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(row[0]), "r"(row[1]));
}

KERNEL void __launch_bounds__(WARPS * 32, 16 / WARPS)
    router_matmul(const float4* x, int width, const float4* weight, OPTIONAL const float4* norm, float epsilon,
                  OPTIONAL const float* bias, int count, OPTIONAL const float4* gate, OPTIONAL const float4* gate_norm,
                  float gate_epsilon, float* logits, int tokens) {
    SHARED float partials[WARPS][TOKENS][ROWS + 1]; // and after a token's sums, its sum of squares
    Router router{weight, norm, epsilon, bias, count, width / 4, gate, gate_norm, gate_epsilon};
    int lane = lane_index(), warp = warp_index(), first_token = blockIdx.y * TOKENS;
    int first_row = min((int)blockIdx.x * ROWS, count), end = first_row < count ? count : router.rows();
    const float4* matrix = router.row(first_row);
    if (first_row == count) norm = gate_norm;
    release_next_kernel();
    for (int at = 8 * threadIdx.x; !blockIdx.y && at < min(ROWS, end - first_row) * router.vectors;
         at += 8 * blockDim.x)
        prefetch_l2(matrix + at, 1);
    x += (int64_t)first_token * router.vectors;
    int token_at[2 * DOWN], row_at[ACROSS];
    UNROLL for (int i = 0; i < 2 * DOWN; i++) token_at[i] =
        min(8 * i + lane / 4, tokens - first_token - 1) * router.vectors;
    UNROLL for (int j = 0; j < ACROSS; j++) row_at[j] = min(8 * j + lane / 4, end - first_row - 1) * router.vectors;
    await_previous_kernel();

    float sums[DOWN][ACROSS][4] = {}, squares[2 * DOWN] = {};
#pragma unroll(DOWN* ACROSS > 2 ? 1 : 4)
    for (int first = 4 * warp; first < router.vectors; first += 4 * WARPS) {
        int at = first + lane % 4;
        float4 values[2 * DOWN], weights[ACROSS], gains = NORMED ? norm[at] : float4{1, 1, 1, 1};
        UNROLL for (int i = 0; i < 2 * DOWN; i++) values[i] = x[token_at[i] + at];
        UNROLL for (int j = 0; j < ACROSS; j++) weights[j] = matrix[row_at[j] + at];
        Split a[2 * DOWN], b[ACROSS];
        UNROLL for (int i = 0; i < 2 * DOWN; i++) squares[i] += sum_of_squares(values[i]), a[i] = values[i];
        UNROLL for (int j = 0; j < ACROSS; j++) b[j] = weights[j] * gains;
        UNROLL for (int i = 0; i < DOWN * ACROSS; i++) {
            const Split &upper = a[i / ACROSS * 2], &lower = a[i / ACROSS * 2 + 1], &row = b[i % ACROSS];
            float step[4] = {}; // tensor cores round their sums towards zero, so none may grow long
            UNROLL for (int k = 0; k < 4; k += 2) {
                mma_tf32(step, upper.low + k, lower.low + k, row.high + k);
                mma_tf32(step, upper.high + k, lower.high + k, row.low + k);
                mma_tf32(step, upper.high + k, lower.high + k, row.high + k);
            }
            UNROLL for (int c = 0; c < 4; c++) sums[i / ACROSS][i % ACROSS][c] += step[c];
        }
    }

    UNROLL for (int i = 0; i < 2 * DOWN; i++) {
        float *mine = partials[warp][8 * i + lane / 4], square = warp_sum<4>(squares[i]);
        UNROLL for (int j = 0; j < 2 * ACROSS; j++) mine[j / 2 * 8 + lane % 4 * 2 + j % 2] =
            sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        if (lane % 4 == 0) mine[ROWS] = square;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TOKENS * ROWS; i += blockDim.x) {
        int token = first_token + i / ROWS, row = first_row + i % ROWS;
        float sum = 0, square = 0;
        UNROLL for (int w = 0; w < WARPS; w++) sum += partials[w][i / ROWS][i % ROWS],
            square += partials[w][i / ROWS][ROWS];
        if (token < tokens && row < end)
            logits[(int64_t)token * router.rows() + row] = sum * router.rms(row, square) + router.bias(row);
    }
}
