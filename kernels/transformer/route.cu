// The second half of `route`: a block takes a token's logits, and gives the ids and scores of the best.

DEVICE float rank_of(float logit) { return logit == logit ? logit : -INFINITY; }

KERNEL void choose_experts(GLOBAL const float* all_logits, int experts, int top_k, int of_all, int sigmoid,
                           OPTIONAL GLOBAL const float* scales, GLOBAL int* all_ids, GLOBAL float* all_scores) {
    GLOBAL const float* logits = all_logits + (int64_t)blockIdx.x * experts;
    GLOBAL int* ids = all_ids + (int64_t)blockIdx.x * top_k;
    // An expert's place is the number of those that beat it, so no thread waits for another.
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        float mine = rank_of(logits[expert]);
        int place = 0;
        for (int rival = 0; rival < experts; rival++) {
            float other = rank_of(logits[rival]);
            place += other > mine || (other == mine && rival < expert);
        }
        if (place < top_k) ids[place] = expert;
    }
    __syncthreads();
    for (int place = threadIdx.x; place < top_k; place += blockDim.x) {
        float logit = logits[ids[place]], best = logits[ids[0]], total = 0;
        for (int rival = 0; rival < (of_all ? experts : top_k); rival++)
            total += expf(logits[of_all ? rival : ids[rival]] - best);
        float score = sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - best) / total;
        all_scores[(int64_t)blockIdx.x * top_k + place] = scales ? score * scales[ids[place]] : score;
    }
}
