// Attention on a GPU. A block takes HEADS queries of one token and KV head through tiles of keys: first a thread
// scores a key, then it mixes one vector of some of the values. The grid is (tokens, heads / HEADS, splits). With
// several splits they take tiles in turn, and `out` gets each one's sums, its best score and its total weight.
// variants: SIZE=128 HEADS=1,4 RAGGED=0 INT8=0
// variants: SIZE=100 HEADS=3 RAGGED=1 INT8=0,1
#include "attention.cuh"

#ifndef TILE
#define TILE 128 // keys, and threads
#endif
#define VECS ((SIZE + VEC - 1) / VEC)
#define LANES (TILE / VECS)

KERNEL MAX_THREADS(TILE) void attend_together(GLOBAL const float* queries, GLOBAL const void* keys,
                                              GLOBAL const void* values, OPTIONAL GLOBAL const float* scales,
                                              int cache_pages, GLOBAL const int* positions, GLOBAL const int* tables,
                                              int sequences, int pages, OPTIONAL GLOBAL const int* starts, int kv_heads,
                                              int window, OPTIONAL GLOBAL const float* sinks, GLOBAL float* out) {
    SHARED float query[HEADS][VECS * VEC];
    SHARED float weights[HEADS][TILE];
    SHARED float lanes[LANES][VECS * VEC];
    SHARED float scratch[TILE];
    int token = gridDim.x - 1 - blockIdx.x; // the longest first
    Place place = place_of(token, cache_pages, positions, tables, sequences, pages, starts);
    int position = place.position;
    int heads = gridDim.y * HEADS, kv_head = blockIdx.y * HEADS / (heads / kv_heads), splits = gridDim.z;
    int me = threadIdx.x, vec = me % VECS, lane = me / VECS;
    int64_t index = (int64_t)token * heads + blockIdx.y * HEADS;

    Vec16 mixed[HEADS];
    float best[HEADS], total[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; h++) {
        mixed[h] = zero_vec(), best[h] = -FLT_MAX, total[h] = 0;
        if (sinks && blockIdx.z == 0) best[h] = fmaxf(sinks[blockIdx.y * HEADS + h], -FLT_MAX), total[h] = me == 0;
        for (int i = me; i < VECS * VEC; i += TILE)
            query[h][i] = i < SIZE && position >= 0 ? queries[(index + h) * SIZE + i] : 0;
    }

    for (int start = first_seen(position, window) + blockIdx.z * TILE; start <= position; start += splits * TILE) {
        __syncthreads();
        int count = min(TILE, position + 1 - start);
        int64_t mine = slot_of(place, start + min(me, count - 1), kv_head, kv_heads);
        float key_scale = INT8 ? scales[2 * mine] : 1, value_scale = INT8 ? scales[2 * mine + 1] : 1;
        Sum scores[HEADS];
#pragma unroll
        for (int h = 0; h < HEADS; h++) scores[h] = zero_sum();
#pragma unroll 8
        for (int r = 0; r < VECS; r++) {
            Vec16 some = cached_vec(INT8, (Bytes)keys, mine, r, SIZE, RAGGED);
#pragma unroll
            for (int h = 0; h < HEADS; h++) {
                float asked[VEC];
#pragma unroll
                for (int i = 0; i < VEC; i++) asked[i] = query[h][r * VEC + i];
                scores[h] = add_products(scores[h], vec_from(asked), some);
            }
        }
#pragma unroll
        for (int h = 0; h < HEADS; h++) {
            float score = total_of(scores[h]) * key_scale, top = fmaxf(best[h], block_max(score, scratch)),
                  kept = expf(best[h] - top);
            float weight = me < count ? expf(score - top) : 0;
            weights[h][me] = weight * value_scale;
            best[h] = top, total[h] = total[h] * kept + weight;
            mixed[h] = blend(mixed[h], kept, zero_vec(), 0);
        }
        __syncthreads();
        for (int first = lane; first < count && lane < LANES; first += 4 * LANES) {
            Vec16 some[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int64_t slot = slot_of(place, start + min(first + i * LANES, count - 1), kv_head, kv_heads);
                some[i] = cached_vec(INT8, (Bytes)values, slot, vec, SIZE, RAGGED);
            }
#pragma unroll
            for (int i = 0; i < 4 * HEADS; i++) {
                int h = i / 4, k = first + i % 4 * LANES;
                mixed[h] = blend(mixed[h], 1, some[i % 4], k < count ? weights[h][k] : 0);
            }
        }
    }

#pragma unroll
    for (int h = 0; h < HEADS; h++) {
        float some[VEC], all = block_sum(total[h], scratch);
        spill(mixed[h], some);
#pragma unroll
        for (int i = 0; i < VEC; i++)
            if (lane < LANES) lanes[lane][i * VECS + vec] = some[i];
        __syncthreads();
        GLOBAL float* result =
            out + (splits > 1 ? ((index + h) * splits + blockIdx.z) * (SIZE + 2) : (index + h) * SIZE);
        for (int i = me; i < SIZE; i += TILE) {
            float sum = 0;
            for (int other = 0; other < LANES; other++) sum += lanes[other][i % VEC * VECS + i / VEC];
            result[i] = splits > 1 || position < 0 ? sum : sum / all;
        }
        if (splits > 1 && me == 0) result[SIZE] = best[h], result[SIZE + 1] = all;
        __syncthreads();
    }
}
