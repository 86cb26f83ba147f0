// A router's logits for a few tokens. The grid is [rows / ROWS, tokens].
// A block's rows are in its registers, CHUNKS float4s a thread, before the kernel ahead has ended.
// targets: sm_75+
// variants: ROWS=2 CHUNKS=2
#include "router.cuh"

constexpr int THREADS = 256;

DEVICE float4 gains_at(const float4* norm, int at) { return norm ? norm[at] : float4{1, 1, 1, 1}; }

KERNEL void MAX_THREADS(THREADS)
    router_matvec(const float4* x, int width, EARLY const float4* weight, OPTIONAL EARLY const float4* norm,
                  float epsilon, OPTIONAL EARLY const float* bias, int count, OPTIONAL EARLY const float4* gate,
                  OPTIONAL EARLY const float4* gate_norm, float gate_epsilon, float* logits) {
    SHARED float4 partials[ROWS + 1][THREADS / 128]; // each warp's sums for the rows, and its sum of squares
    release_next_kernel();
    Router router{weight, norm, epsilon, bias, count, width / 4, gate, gate_norm, gate_epsilon};
    float4 weights[ROWS][CHUNKS] = {}, values[CHUNKS];
    UNROLL for (int i = 0; i < ROWS * CHUNKS; i++) {
        int row = blockIdx.x * ROWS + i / CHUNKS, at = i % CHUNKS * THREADS + threadIdx.x;
        if (at < router.vectors)
            weights[i / CHUNKS][i % CHUNKS] =
                router.row(row)[at] * gains_at(router.is_gate(row) ? gate_norm : norm, at);
    }
    int row = blockIdx.x * ROWS + threadIdx.x;
    float addend = router.bias(row);
    await_previous_kernel();

    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        int at = chunk * THREADS + threadIdx.x;
        values[chunk] = at < router.vectors ? x[blockIdx.y * router.vectors + at] : float4{};
    }
    float sums[ROWS + 1] = {};
    UNROLL for (int i = 0; i <= ROWS; i++) {
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) sums[i] +=
            sum_of(values[chunk] * (i < ROWS ? weights[i][chunk] : values[chunk]));
        sums[i] = warp_sum(sums[i]);
    }
    UNROLL for (int i = 0; i <= ROWS; i++) if (!lane_index())((float*)partials[i])[threadIdx.x / 32] = sums[i];
    __syncthreads();
    if (threadIdx.x >= ROWS || row >= router.rows()) return;
    auto total = [&](int i) { return sum_of(partials[i][0] + partials[i][1]); };
    logits[blockIdx.y * router.rows() + row] = total(threadIdx.x) * router.rms(row, total(ROWS)) + addend;
}
