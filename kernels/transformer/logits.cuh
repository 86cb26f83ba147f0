// A block's passes over one row of logits.
#pragma once
#include "sampling.cuh"

#if ALONE // a block is one thread, so a CPU's compiler is spared barriers within loops
#undef __syncthreads
#define __syncthreads()
#define block_sum(value, scratch) (value)
#define block_max(value, scratch) (value)
#define block_min(value, scratch) (value)
#endif

#define MAX_BLOCK 1024
#define AT_ONCE (ALONE ? 1 : 8)

// A loop over this thread's tokens, each as `i` and `LOGIT`. It loads several before it uses the first.
#define EACH_TOKEN(i)                                                                                                  \
    for (int first = threadIdx.x; first < row.count; first += AT_ONCE * blockDim.x)                                    \
    _Pragma("unroll") for (int n = 0, i = load_ahead(row, first, ahead); n < AT_ONCE;                                  \
                           n++, i += blockDim.x) if (i < row.count)
#define LOGIT ahead[n]

typedef struct {
    GLOBAL const float* logits;
    GLOBAL const uint* seen;
    int count;
    float penalty, best, temperature;
} Row;

DEVICE int load_ahead(Row row, int first, float* ahead) {
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++) ahead[n] = row.logits[min(first + n * (int)blockDim.x, row.count - 1)];
    return first;
}

// The lowest id among the threads' candidates with the highest value.
DEVICE int winner(float value, int id, LOCAL float* floats, LOCAL int* ints) {
    return block_min(block_max(value, floats) == value ? id : INT_MAX, ints);
}

// A running logsumexp: `mass` is the sum of exp(logit - top).
typedef struct {
    float top, mass;
} Mass;

DEVICE Mass with_logit(Mass sum, float logit) {
    float lesser = expf(-fabsf(logit - sum.top));
    Mass more = {fmaxf(sum.top, logit), logit > sum.top ? sum.mass * lesser + 1 : sum.mass + lesser};
    return more;
}

// Writes `token` and then the likeliest ones, with their log-probabilities. `mine` is over this thread's logits.
DEVICE void report(Row row, Mass mine, int token, int alternatives, GLOBAL int* ids, GLOBAL float* logprobs,
                   LOCAL float* floats, LOCAL int* ints) {
    float peak = block_max(mine.top, floats), log_mass = logf(block_sum(mine.mass * expf(mine.top - peak), floats));
    float ahead[AT_ONCE];
    int id = token;
    for (int rank = 0; rank <= alternatives; rank++) {
        if (threadIdx.x == 0) ids[rank] = id, logprobs[rank] = row.logits[id] - peak - log_mass;
        if (rank == alternatives) break;
        float above = rank ? row.logits[id] : INFINITY, best = -INFINITY;
        int next = INT_MAX;
        EACH_TOKEN(i) {
            float logit = LOGIT;
            if (logit > best && (logit < above || (logit == above && i > id))) best = logit, next = i;
        }
        id = winner(best, next, floats, ints);
    }
}
