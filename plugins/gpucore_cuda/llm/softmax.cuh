// Flash attention's online softmax, in base 2, for scores that lie as the sums of mma do: a lane has parts of two
// queries, eight rows apart.
#pragma once
#include "heads.cuh"

struct Softmax {
    float top[2] = {NO_SCORE, NO_SCORE}; // the score that weights are relative to
    float mass[2] = {};                  // this lane's sum of weights
    float decay[2];                      // what the latest `include` did to the earlier weights

    // Takes in the scores of some more keys.
    template <int N> METHOD void include(const float (&scores)[N]) {
        UNROLL for (int h = 0; h < 2; h++) {
            float best = top[h];
            UNROLL for (int i = 2 * h; i < N; i += 4) best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
            best = warp_max<4>(best);
            // Weights up to 2^8 do no harm, and letting the reference lag spares most of the rescaling.
            best = best > top[h] + 8 ? best : top[h];
            decay[h] = exp2_fast(top[h] - best), top[h] = best, mass[h] *= decay[h];
        }
    }

    // Turns those scores into weights. Weight i adds `part(i)` of itself to the mass.
    template <int N, class Part> METHOD void weigh(float (&scores)[N], Part part) {
        UNROLL for (int i = 0; i < N; i++) {
            int h = i / 2 % 2;
            scores[i] = exp2_fast(scores[i] - top[h]), mass[h] += scores[i] * part(i);
        }
    }

    METHOD bool decayed() const { return __any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1); }

    // Brings the weighted sums of the earlier values into line with the latest weights.
    template <int N> METHOD void rescale(float (&sums)[N]) const {
        if (decayed()) UNROLL for (int i = 0; i < N; i++) sums[i] *= decay[i / 2 % 2];
    }

    METHOD float total(int h) const { return warp_sum<4>(mass[h]); }
};

// Rounds weights into the left operand of their product with the values.
template <int N> DEVICE void round_weights(uint (&to)[N], const float (&weights)[2 * N]) {
    UNROLL for (int i = 0; i < N; i++) to[i] = pair_of(weights[2 * i], weights[2 * i + 1]);
}
