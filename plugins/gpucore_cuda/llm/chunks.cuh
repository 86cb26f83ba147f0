// A warp's attention over chunks of 16 cached tokens, which are the rows of mma. Its columns are up to eight queries.
// The warp mixes one SLICE of the values' elements.
#pragma once
#include "partials.cuh"

constexpr int CHUNK = 16, PANEL_BYTES = CHUNK * 128; // of `swizzled`
constexpr int QUERY_PITCH = ROOM + 8;                // in shared memory, where it spares ldmatrix its bank conflicts

DEVICE uint transposed(uint pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// A lane has the columns 2 * (lane % 4) + c.
template <int COLUMNS> struct Columns {
    static_assert(COLUMNS <= 8, "too many for mma");
    float sums[SLICE / 16][4] = {}; // [n][2h + c] is element 16n + 8h + lane / 4
    float scores[4];                // [2h + c] is for the chunk's token lane / 4 + 8h
    float top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};

    METHOD void score(const uint8_t* keys, const half* queries) {
        int lane = lane_index();
        const half* query = queries + min(lane % 8, COLUMNS - 1) * QUERY_PITCH;
        float some[4] = {}, more[4] = {}; // two chains of products take half as long
        UNROLL for (int j = 0; j < ceil_div(SIZE, 32); j++) {
            uint4 q = load_matrices(query + 32 * j + lane / 8 * 8);
            uint4 first = load_matrices(keys + swizzled(lane % 16, j % 2 * 4 + lane / 16, CHUNK) + j / 2 * PANEL_BYTES);
            uint4 second =
                load_matrices(keys + swizzled(lane % 16, j % 2 * 4 + 2 + lane / 16, CHUNK) + j / 2 * PANEL_BYTES);
            mma(some, &first.x, q.x, q.y), mma(more, &second.x, q.z, q.w);
        }
        UNROLL for (int i = 0; i < 4; i++) scores[i] = some[i] + more[i];
    }

    // Turns the scores into weights. Columns c see the positions from `oldest[c]` to `newest[c]`.
    METHOD void weigh(int chunk, const int (&oldest)[2], const int (&newest)[2]) {
        UNROLL for (int i = 0; i < 4; i++) {
            int position = chunk * CHUNK + lane_index() / 4 + i / 2 * 8;
            if (position < oldest[i % 2] || position > newest[i % 2]) scores[i] = -INFINITY;
        }
        UNROLL for (int c = 0; c < 2; c++) {
            float best = fmaxf(top[c], warp_max<32, 4>(fmaxf(scores[c], scores[c + 2])));
            float decay = exp2_fast(top[c] - best);
            scores[c] = exp2_fast(scores[c] - best), scores[c + 2] = exp2_fast(scores[c + 2] - best);
            top[c] = best, mass[c] = mass[c] * decay + scores[c] + scores[c + 2];
            UNROLL for (int n = 0; n < SLICE / 16; n++) sums[n][c] *= decay, sums[n][c + 2] *= decay;
        }
    }

    METHOD void mix(const uint8_t* values) {
        int lane = lane_index();
        uint b0 = transposed(pair_of(scores[0], scores[1])), b1 = transposed(pair_of(scores[2], scores[3]));
        UNROLL for (int n = 0; n < SLICE / 16; n++) {
            uint4 a = load_matrices<true>(values + swizzled(lane % 8 + lane / 16 * 8, 2 * n + lane / 8 % 2, CHUNK));
            mma(sums[n], &a.x, b0, b1);
        }
    }

    // One for each column, as in partials.cuh.
    METHOD void write_records(float* records) const {
        int lane = lane_index();
        UNROLL for (int c = 0; c < 2; c++) {
            float total = warp_sum<32, 4>(mass[c]);
            if (lane % 4 * 2 + c >= COLUMNS) continue;
            float* record = records + (lane % 4 * 2 + c) * record_floats(SLICE);
            UNROLL for (int n = 0; n < SLICE / 8; n++) record[8 * n + lane / 4] = sums[n / 2][n % 2 * 2 + c];
            if (lane < 4) *(float2*)(record + SLICE) = {top[c], total};
        }
    }
};
