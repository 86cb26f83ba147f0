// The second half of `route`, with a warp for each token. A row of `logits` is `stride` long.
// targets: sm_75+
// variants: PER_LANE=4
#include "top_k.cuh"

KERNEL void choose(const float* logits, int tokens, int stride, int count, int top_k, int scoring,
                   OPTIONAL const float* scales, int* ids, float* scores) {
    int token = blockIdx.x * blockDim.x / 32 + warp_index(), lane = lane_index();
    release_next_kernel();
    await_previous_kernel();
    if (token >= tokens) return;
    Logits mine{logits + (int64_t)token * stride, count};
    int expert = mine.top(top_k);
    float score = mine.score(expert, top_k, scoring, scales);
    if (lane < top_k) ids[token * top_k + lane] = expert, scores[token * top_k + lane] = score;
}
