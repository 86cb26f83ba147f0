// Chooses each sequence's next token, with a block for each. gpucore/ops/transformer/sample.py defines the result.
// A token's depth is how far its score lies below the best. Every filter is a limit on that, found without sorting.
// variants: ALONE=0
#include "logits.cuh"

#define BINS 2048

DEVICE float penalised(Row row, int i, float logit) {
    if (row.penalty == 1 || !(row.seen[i / 32] >> i % 32 & 1)) return logit;
    return logit > 0 ? logit / row.penalty : logit * row.penalty;
}
DEVICE float depth_of(Row row, int i, float logit) {
    return fabsf((penalised(row, i, logit) - row.best) / row.temperature);
}

// The least depth down to which tokens weigh `wanted`, among those within `limit`. Each weighs 1, or if `unit` is not
// zero, that times its odds against the best. Depths order as their bits do, so three histograms settle them all.
DEVICE float depth_weighing(Row row, float limit, float unit, uint wanted, LOCAL uint* bins, LOCAL uint* sums) {
    float ahead[AT_ONCE];
    uint found = 0;
    for (int shift = 22; shift >= 0; shift -= 11) {
        for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) bins[bin] = 0;
        __syncthreads();
        EACH_TOKEN(i) {
            float depth = depth_of(row, i, LOGIT);
            uint bits = __float_as_uint(depth) >> shift;
            if (depth <= limit && bits / BINS == found)
                atomicAdd(bins + bits % BINS, unit > 0 ? (uint)(unit * expf(-depth) + 0.5f) : 1u);
        }
        __syncthreads();
        for (int part = threadIdx.x; part < BINS / 32; part += blockDim.x) {
            uint sum = 0;
            for (int i = 0; i < 32; i++) sum += bins[part * 32 + (i + part) % 32];
            sums[part] = sum;
        }
        __syncthreads();
        int bin = 0;
        for (; bin < BINS - 32 && sums[bin / 32] < wanted; bin += 32) wanted -= sums[bin / 32];
        for (; bin < BINS - 1 && bins[bin] < wanted; bin++) wanted -= bins[bin];
        found = found * BINS + bin;
        __syncthreads();
    }
    return fminf(limit, __uint_as_float(found)); // if they never weigh that much, this is NaN and the limit stays
}

KERNEL MAX_THREADS(MAX_BLOCK) void sample_tokens(GLOBAL const float* logits, int vocabulary,
                                                 GLOBAL const float* options, GLOBAL const uint* seeds,
                                                 GLOBAL uint* seen, GLOBAL int* positions, GLOBAL int* tokens,
                                                 int alternatives, GLOBAL int* ids, GLOBAL float* logprobs) {
    SHARED float floats[MAX_BLOCK];
    SHARED int ints[MAX_BLOCK];
    SHARED uint bins[BINS];
    SHARED uint sums[BINS / 32];
    int64_t sequence = blockIdx.x;
    int position = positions[sequence];
    options += 5 * sequence, seen += sequence * ((vocabulary + 31) / 32);
    ids += sequence * (1 + alternatives), logprobs += sequence * (1 + alternatives);
    float top_k = options[1], top_p = options[2], min_p = options[3];
    Row row = {logits + sequence * vocabulary, seen, position < 0 ? 0 : vocabulary, options[4], 0, options[0]};

    float ahead[AT_ONCE], best = -INFINITY;
    Mass mass = {-FLT_MAX, 0};
    int token = INT_MAX, broken = 0;
    EACH_TOKEN(i) {
        float logit = LOGIT, score = penalised(row, i, logit);
        broken |= !is_finite(logit);
        mass = with_logit(mass, logit);
        if (score > best || token == INT_MAX) best = score, token = i;
    }
    broken = block_max(broken, ints) | !is_finite(block_max(best, floats));
    broken |= !options_hold(row.temperature, top_k, top_p, min_p, row.penalty);
    if (broken || position < 0) {
        for (int i = threadIdx.x; i <= alternatives; i += blockDim.x) ids[i] = position < 0 ? 0 : -1, logprobs[i] = 0;
        return;
    }
    token = winner(best, token, floats, ints);

    if (row.temperature > 0) {
        row.best = penalised(row, token, row.logits[token]);
        float limit = FLT_MAX;
        if (top_k >= 1 && top_k < vocabulary) limit = depth_weighing(row, limit, 0, (uint)top_k, bins, sums);
        if (top_p < 1) {
            float odds = 0, whole = 2147483648.0f;
            EACH_TOKEN(i) odds += depth_of(row, i, LOGIT) <= limit ? expf(-depth_of(row, i, LOGIT)) : 0;
            limit =
                depth_weighing(row, limit, whole / block_sum(odds, floats), (uint)fmaxf(top_p * whole, 1), bins, sums);
        }
        if (min_p > 0) limit = fminf(limit, -logf(min_p));
        uint key = mixed(mixed(seeds[sequence]) + position);
        best = -INFINITY;
        EACH_TOKEN(i) {
            float depth = depth_of(row, i, LOGIT), uniform = ((mixed(key + i * 0x9e3779b9u) >> 9) + 0.5f) / (1 << 23);
            float score = depth <= limit ? -depth - logf(-logf(uniform)) : -INFINITY;
            if (score > best) best = score, token = i;
        }
        token = winner(best, token, floats, ints);
    }

    report(row, mass, token, alternatives, ids, logprobs, floats, ints);
    __syncthreads();
    if (threadIdx.x == 0)
        tokens[sequence] = token, positions[sequence] = (uint)position + 1, seen[token / 32] |= 1u << token % 32;
}
