// The gated delta net, after convolution.cu has made `mixed` [tokens, CHANNELS].
// variants: KEY_HEADS=16 KEY_SIZE=128 HEADS=32 VALUE_SIZE=128 TILED=1 IN_REGISTERS=1
#include "delta_net.cuh"

#if IN_REGISTERS // a CPU has too few, and would only take long to compile
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

struct Factors {
    float decay, strength, key_scale, query_scale;
};

// The factors of each token's heads, by `group` threads a head.
KERNEL void weigh(const float* x, const float* mixed, const float* rate, const float* alpha_bias, int tokens,
                  Factors* factors, int group) {
    SHARED float scratch[256];
    int64_t index = thread_index() / group, token = index / HEADS;
    int head = index % HEADS, lane = threadIdx.x % group;
    int64_t query = token * CHANNELS + key_head_of(head) * KEY_SIZE;
    float queries = 0, keys = 0;
    for (int i = lane; token < tokens && i < KEY_SIZE; i += group) {
        queries += mixed[query + i] * mixed[query + i];
        keys += mixed[query + KEYS_AT + i] * mixed[query + KEYS_AT + i];
    }
    queries = group_sum(queries, group, scratch), keys = group_sum(keys, group, scratch);
    if (token >= tokens || lane) return;
    float alpha = x[token * INPUTS + ALPHAS_AT + head], beta = x[token * INPUTS + BETAS_AT + head];
    Factors found = {expf(rate[head] * softplus(alpha + alpha_bias[head])), logistic(beta), unit_scale(keys),
                     unit_scale(queries) * rsqrtf(KEY_SIZE)};
    factors[index] = found;
}

// A thread takes one column of a head's memory through a sequence's tokens. Columns do not depend on each other.
KERNEL void recur(const float* mixed, const Factors* factors, float* memory, SEQUENCES_PARAMETERS, float* out) {
    Sequences pass = SEQUENCES;
    Run run = pass.run(blockIdx.x);
    int head = blockIdx.y, column = blockIdx.z * blockDim.x + threadIdx.x;
    while (run.end > run.first && !pass.real(run.end - 1)) run.end--;
    if (column >= VALUE_SIZE || run.end == run.first) return;
    int64_t slot_size = HEADS * KEY_SIZE * VALUE_SIZE, source = pass.source(run.sequence);
    memory += head * KEY_SIZE * VALUE_SIZE + column;

    float state[KEY_SIZE];
    UNROLL for (int i = 0; i < KEY_SIZE; i++) state[i] = source < 0 ? 0 : memory[source * slot_size + i * VALUE_SIZE];
    for (int64_t token = run.first; token < run.end; token++) {
        if (!pass.real(token)) continue;
        const float *query = mixed + token * CHANNELS + key_head_of(head) * KEY_SIZE, *key = query + KEYS_AT;
        Factors by = factors[token * HEADS + head];
        float known = 0, recalled = 0, value = mixed[token * CHANNELS + VALUES_AT + head * VALUE_SIZE + column];
        UNROLL for (int i = 0; i < KEY_SIZE; i++) known += key[i] * state[i];
        float change = by.strength * (value - known * by.key_scale * by.decay) * by.key_scale;
        UNROLL for (int i = 0; i < KEY_SIZE; i++) {
            state[i] = state[i] * by.decay + key[i] * change;
            recalled += query[i] * state[i];
        }
        out[(token * HEADS + head) * VALUE_SIZE + column] = recalled * by.query_scale;
        int64_t target = pass.target(token);
        if (target < 0) continue;
        UNROLL for (int i = 0; i < KEY_SIZE; i++) memory[target * slot_size + i * VALUE_SIZE] = state[i];
    }
}

// In place, by `group` threads a head. It also clears the padding, which `recur` may have left unwritten.
KERNEL void norm_and_gate(const float* x, const float* weight, float epsilon, SEQUENCES_PARAMETERS, float* out,
                          int group) {
    SHARED float scratch[256];
    Sequences pass = SEQUENCES;
    int64_t index = thread_index() / group, token = index / HEADS, start = index * VALUE_SIZE;
    int lane = threadIdx.x % group;
    bool real = token < tokens && pass.sequence_of(token) >= 0;
    float squares = 0;
    for (int i = lane; real && i < VALUE_SIZE; i += group) squares += out[start + i] * out[start + i];
    float scale = rsqrtf(group_sum(squares, group, scratch) / VALUE_SIZE + epsilon);
    for (int i = lane; token < tokens && i < VALUE_SIZE; i += group) {
        float gate = x[token * INPUTS + GATES_AT + index % HEADS * VALUE_SIZE + i];
        out[start + i] = real ? out[start + i] * scale * weight[i] * gate * logistic(gate) : 0;
    }
}
