// Scores given tokens, with a block for each. gpucore/ops/transformer/log_probabilities.py defines the result.
// variants: ALONE=0
#include "logits.cuh"

KERNEL MAX_THREADS(MAX_BLOCK) void score_tokens(GLOBAL const float* logits, int vocabulary, GLOBAL const int* tokens,
                                                int alternatives, GLOBAL int* ids, GLOBAL float* logprobs) {
    SHARED float floats[MAX_BLOCK];
    SHARED int ints[MAX_BLOCK];
    int64_t index = blockIdx.x;
    ids += index * (1 + alternatives), logprobs += index * (1 + alternatives);
    Row row = {logits + index * vocabulary, 0, vocabulary, 1, 0, 0};

    float ahead[AT_ONCE];
    Mass mass = {-FLT_MAX, 0};
    int token = tokens[index], broken = token < 0 || token >= vocabulary;
    EACH_TOKEN(i) broken |= !is_finite(LOGIT), mass = with_logit(mass, LOGIT);
    if (block_max(broken, ints)) {
        for (int i = threadIdx.x; i <= alternatives; i += blockDim.x) ids[i] = -1, logprobs[i] = 0;
        return;
    }
    report(row, mass, token, alternatives, ids, logprobs, floats, ints);
}
