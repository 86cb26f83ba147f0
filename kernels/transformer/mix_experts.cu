// What `mix_experts` does round its products. A pair is a token and one of its experts. Sorted by expert, each pair
// has a slot, which is its row in every product. A group is a run of one expert's slots.
#include "token_groups.cuh"

#define MAX_EXPERTS 4096 // as in experts_portable.py

// A counting sort by one block. The order within an expert varies, which changes no row's result.
KERNEL void group_pairs(GLOBAL const int* ids, int pairs, int experts, int size, GLOBAL int* slots, GLOBAL int* groups,
                        int most) {
    SHARED int counts[MAX_EXPERTS];
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
    for (int group = threadIdx.x; group < most; group += blockDim.x) store_group(groups, group, 0, 0, 0);
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x)
        slots[pair] = (uint)ids[pair] < (uint)experts ? atomicAdd(&counts[ids[pair]], 1) : -1;
    __syncthreads();

    // Each thread takes a run of experts, and turns their counts into their first slots.
    int each = (experts + blockDim.x - 1) / blockDim.x, first = min((int)threadIdx.x * each, experts);
    int slot = 0, group = 0;
    for (int expert = 0; expert < first; expert++) slot += counts[expert], group += (counts[expert] + size - 1) / size;
    __syncthreads();
    for (int expert = first; expert < min(first + each, experts); expert++) {
        int end = slot + counts[expert];
        counts[expert] = slot;
        for (; slot < end; slot = min(slot + size, end))
            store_group(groups, group++, expert, slot, min(slot + size, end));
    }
    __syncthreads();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x)
        if (slots[pair] >= 0) slots[pair] += counts[ids[pair]];
}

KERNEL void spread_tokens(GLOBAL const float* x, GLOBAL const int* slots, int top_k, int width, GLOBAL float* out) {
    int slot = slots[blockIdx.x];
    if (slot < 0) return;
    for (int column = threadIdx.x; column < width; column += blockDim.x)
        out[(int64_t)slot * width + column] = x[(int64_t)(blockIdx.x / top_k) * width + column];
}

// Without `slots`, the results are in the order of the pairs.
KERNEL void combine_experts(GLOBAL const float* results, GLOBAL const int* ids, int experts,
                            OPTIONAL GLOBAL const int* slots, GLOBAL const float* scores, int top_k, int width,
                            OPTIONAL GLOBAL const float* residual, GLOBAL float* out) {
    int token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    int64_t at = (int64_t)token * width + column;
    float sum = 0;
#pragma unroll 4
    for (int pair = token * top_k; pair < (token + 1) * top_k; pair++) {
        // A pair with no expert reads too, and drops what it read, so that no load waits for a branch.
        float result = scores[pair] * results[(int64_t)(slots ? max(slots[pair], 0) : pair) * width + column];
        sum += (uint)ids[pair] < (uint)experts ? result : 0;
    }
    out[at] = residual ? sum + residual[at] : sum;
}
