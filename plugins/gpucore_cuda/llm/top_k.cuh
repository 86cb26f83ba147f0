// How a warp chooses a token's experts from the router's logits. A lane looks after PER_LANE of them.
#pragma once
#include "warp.cuh"

enum { SOFTMAX_OF_CHOSEN, SOFTMAX_OF_ALL, SIGMOID }; // in the order of route.py's Scoring

// An integer that orders as the logit does, with NaN as -inf.
DEVICE int rank_key(float logit) {
    int bits = __float_as_int(fmaxf(logit, -INFINITY) + 0.0f); // the sum turns -0 into 0
    return bits ^ (bits >> 31 & INT_MAX);
}

// These read past the L1 cache, since some callers have not waited for the kernel ahead.
struct Logits {
    const float* values;
    int count;

    // Lane r gets the expert of rank r, for r below `ranks`. The other lanes get expert 0.
    METHOD int top(int ranks) const {
        constexpr int NONE = ~INT_MAX;
        int lane = lane_index(), keys[PER_LANE], ids[PER_LANE], mine = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            ids[i] = lane + 32 * i;
            int key = rank_key(__ldcg(values + min(ids[i], count - 1)));
            keys[i] = ids[i] < count ? key : NONE;
        }
        // Each lane sorts its own, by odd-even transposition, which keeps equals in order. Then they are merged.
        UNROLL for (int pass = 0; pass < PER_LANE; pass++) {
            UNROLL for (int i = pass % 2; i + 1 < PER_LANE; i += 2) {
                int key = keys[i], id = ids[i];
                if (keys[i + 1] > key) keys[i] = keys[i + 1], ids[i] = ids[i + 1], keys[i + 1] = key, ids[i + 1] = id;
            }
        }
#pragma unroll 1
        for (int rank = 0; rank < ranks; rank++) {
            int best = warp_least(keys[0] == warp_greatest(keys[0]) ? ids[0] : INT_MAX);
            if (lane == rank) mine = best;
            bool taken = ids[0] == best;
            UNROLL for (int i = 0; i < PER_LANE; i++) {
                if (taken)
                    keys[i] = i + 1 < PER_LANE ? keys[i + 1] : NONE, ids[i] = i + 1 < PER_LANE ? ids[i + 1] : INT_MAX;
            }
        }
        return mine;
    }

    // For each lane's expert from `top(top_k)`.
    METHOD float score(int expert, int top_k, int scoring, const float* scales) const {
        float logit = __ldcg(values + expert), scale = scales ? scales[expert] : 1;
        if (scoring == SIGMOID) return sigmoid(logit) * scale;
        float best = __shfl_sync(ALL_LANES, logit, 0), weight = expf(logit - best), rivals = 0;
        if (scoring == SOFTMAX_OF_CHOSEN)
            rivals = lane_index() < top_k ? weight : 0;
        else
            for (int i = lane_index(); i < count; i += 32) rivals += expf(__ldcg(values + i) - best);
        return weight / warp_sum(rivals) * scale;
    }
};
