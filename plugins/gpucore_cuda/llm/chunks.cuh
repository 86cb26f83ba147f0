// A warp's attention over chunks of cached tokens, in tiles of 16, which are the rows of mma. Its columns are up to
// eight queries. The warp mixes one SLICE of the values' elements.
#pragma once
#include "int8_cache.cuh"
#include "partials.cuh"

constexpr int TILES = INT8 ? 2 : 1, CHUNK = 16 * TILES; // so that as many bytes are on their way
constexpr int PANEL_BYTES = CHUNK * 128;                // of `swizzled`
constexpr int QUERY_PITCH = ROOM + 8;                   // in shared memory, where it spares ldmatrix its bank conflicts

DEVICE uint transposed(uint pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Pieces 2j and 2j + 1, of 16 bytes each, of a tile's keys or values.
template <bool TRANSPOSED = false> DEVICE uint4 load_pieces(const uint8_t* chunk, int tile, int j) {
    int lane = lane_index();
    const uint8_t* panel = chunk + j / 4 * PANEL_BYTES + tile * 16 * 128;
    return load_matrices<TRANSPOSED>(panel + swizzled(lane % 16, j % 4 * 2 + lane / 16, CHUNK));
}

// A lane has the columns 2 * (lane % 4) + c. In an int8 cache, `scale` is that of the chunk's token number `lane`.
template <int COLUMNS> struct Columns {
    static_assert(COLUMNS <= 8, "too many for mma");
    float sums[SLICE / 16][4] = {}; // [n][2h + c] is element 16n + `element(h)`
    float scores[4 * TILES];        // [2h + c] is for the chunk's token `token(h)`
    float top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};

    static METHOD int element(int h) { return INT8 ? lane_index() / 4 * 2 + h : 8 * h + lane_index() / 4; }
    static METHOD int token(int h) { return 8 * h + lane_index() / 4; }

    METHOD void apply(float scale) {
        UNROLL for (int h = 0; h < (INT8 ? 2 * TILES : 0); h++) {
            float factor = __shfl_sync(ALL_LANES, scale * (1 / CODE_UNIT), token(h));
            scores[2 * h] *= factor, scores[2 * h + 1] *= factor;
        }
    }

    METHOD void score(const uint8_t* keys, const half* queries, float scale) {
        int lane = lane_index();
        float some[4 * TILES] = {}, more[4 * TILES] = {}; // two chains of products take half as long
        UNROLL for (int j = 0; j < ceil_div(SIZE, 32); j++) {
#if INT8
            // A lane has four neighbouring codes where mma expects two pairs, so it takes the queries' elements alike.
            const uint2* query = (const uint2*)(queries + min(lane / 4, COLUMNS - 1) * QUERY_PITCH + 32 * j) + lane % 4;
            auto add = [](float* to, uint upper, uint lower, uint2 q) {
                uint a[] = {widened<0, 1>(upper), widened<0, 1>(lower), widened<2, 3>(upper), widened<2, 3>(lower)};
                mma(to, a, q.x, q.y);
            };
            uint2 first = query[0], second = query[4];
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                uint4 codes = load_pieces(keys, tile, j);
                add(some + 4 * tile, codes.x, codes.y, first), add(more + 4 * tile, codes.z, codes.w, second);
            }
#else
            uint4 q = load_matrices(queries + min(lane % 8, COLUMNS - 1) * QUERY_PITCH + 32 * j + lane / 8 * 8);
            uint4 first = load_pieces(keys, 0, 2 * j), second = load_pieces(keys, 0, 2 * j + 1);
            mma(some, &first.x, q.x, q.y), mma(more, &second.x, q.z, q.w);
#endif
        }
        UNROLL for (int i = 0; i < 4 * TILES; i++) scores[i] = some[i] + more[i];
        apply(scale);
    }

    // Turns the scores into weights. Columns c see the positions from `oldest[c]` to `newest[c]`.
    METHOD void weigh(int chunk, const int (&oldest)[2], const int (&newest)[2]) {
        UNROLL for (int i = 0; i < 4 * TILES; i++) {
            int position = chunk * CHUNK + token(i / 2);
            if (position < oldest[i % 2] || position > newest[i % 2]) scores[i] = -INFINITY;
        }
        UNROLL for (int c = 0; c < 2; c++) {
            float best = scores[c];
            UNROLL for (int i = c + 2; i < 4 * TILES; i += 2) best = fmaxf(best, scores[i]);
            best = fmaxf(top[c], warp_max<32, 4>(best));
            float decay = exp2_fast(top[c] - best);
            top[c] = best, mass[c] *= decay;
            UNROLL for (int i = c; i < 4 * TILES; i += 2) mass[c] += scores[i] = exp2_fast(scores[i] - best);
            UNROLL for (int n = 0; n < SLICE / 16; n++) sums[n][c] *= decay, sums[n][c + 2] *= decay;
        }
    }

    METHOD void mix(const uint8_t* values, float scale) {
        apply(scale);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const float* weights = scores + 4 * tile;
            uint b0 = transposed(pair_of(weights[0], weights[1])), b1 = transposed(pair_of(weights[2], weights[3]));
#if INT8
            // Transposed as if they were float16, a lane's codes are two neighbouring elements of two tokens.
            auto add = [&](float* to, uint early, uint late) {
                uint a[] = {widened<0, 2>(early), widened<1, 3>(early), widened<0, 2>(late), widened<1, 3>(late)};
                mma(to, a, b0, b1);
            };
            UNROLL for (int j = 0; j < SLICE / 32; j++) {
                uint4 codes = load_pieces<true>(values, tile, j);
                add(sums[2 * j], codes.x, codes.y), add(sums[2 * j + 1], codes.z, codes.w);
            }
#else
            int lane = lane_index();
            UNROLL for (int n = 0; n < SLICE / 16; n++) {
                uint4 a = load_matrices<true>(values + swizzled(lane % 8 + lane / 16 * 8, 2 * n + lane / 8 % 2, CHUNK));
                mma(sums[n], &a.x, b0, b1);
            }
#endif
        }
    }

    // One for each column, as in partials.cuh.
    METHOD void write_records(float* records) const {
        int lane = lane_index();
        UNROLL for (int c = 0; c < 2; c++) {
            float total = warp_sum<32, 4>(mass[c]);
            if (lane % 4 * 2 + c >= COLUMNS) continue;
            float* record = records + (lane % 4 * 2 + c) * record_floats(SLICE);
            UNROLL for (int n = 0; n < SLICE / 8; n++) record[n / 2 * 16 + element(n % 2)] = sums[n / 2][n % 2 * 2 + c];
            if (lane < 4) *(float2*)(record + SLICE) = {top[c], total};
        }
    }
};
