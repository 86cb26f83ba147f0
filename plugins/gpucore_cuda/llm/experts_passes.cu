// The passes round the products of grouped experts, in their order. `table` holds the Places, and then the Groups.
// targets: sm_75+
// variants: TOKENS=128 VECTORS=1 ACTIVATION=1
#include "epilogue.cuh"
#include "groups.cuh"
#include "staging.cuh"

// One block, with five ints of shared memory for each expert.
KERNEL void MAX_THREADS(1024) group_pairs(const int* ids, int pairs, int count, int4* table, int most_groups) {
    struct Tally {
        int pairs, first_group, first_staged, first_row;
    };
    extern __shared__ __align__(16) uint8_t memory[];
    SHARED Tally all;
    Tally* tallies = (Tally*)memory;
    int* placed = (int*)(tallies + count); // of each expert's pairs, so far
    Group* groups = (Group*)(table + pairs);
    release_next_kernel();
    for (int expert = threadIdx.x; expert < count; expert += blockDim.x) tallies[expert].pairs = placed[expert] = 0;
    if (!threadIdx.x) all = {};
    await_previous_kernel();
    __syncthreads();
#pragma unroll 8
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        if (uint expert = ids[pair]; expert < count) atomicAdd(&tallies[expert].pairs, 1);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
        int mine = tallies[expert].pairs, rest = mine % TOKENS;
        if (!mine) continue;
        Tally tally{mine, atomicAdd(&all.first_group, ceil_div(mine, TOKENS)),
                    atomicAdd(&all.first_staged, mine - rest + (rest ? tile_for(rest) : 0)),
                    atomicAdd(&all.first_row, mine)};
        for (int done = 0; done < mine; done += TOKENS)
            groups[tally.first_group + done / TOKENS] = {expert, min(mine - done, TOKENS), tally.first_staged + done,
                                                         tally.first_row + done};
        tallies[expert] = tally;
    }
    __syncthreads();
    for (int spare = all.first_group + threadIdx.x; spare < most_groups; spare += blockDim.x) groups[spare] = {};
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        Place place{-1};
        if (uint expert = ids[pair]; expert < count) {
            Tally tally = tallies[expert];
            int rank = atomicAdd(placed + expert, 1), index = rank % TOKENS, done = rank - index;
            place = {tally.first_row + rank, tally.first_staged + done, index, tile_for(tally.pairs - done)};
        }
        ((Place*)table)[pair] = place;
    }
}

DEVICE void store_at(const Piece& piece, Place place, uint8_t* staged, int inputs) {
    int64_t token_bytes = ceil_div(inputs, SLAB) * SLAB * 2;
    if (place.row >= 0) piece.store(staged + place.first_staged * token_bytes, place.index, place.tile);
}

// A block a token, which it stages for each of its experts.
KERNEL void MAX_THREADS(1024) stage_pairs(const float* x, int width, OPTIONAL const float* norm, float epsilon,
                                          AWAITED const int4* table, int top_k, uint8_t* staged, float* token_scales) {
    int token = blockIdx.x;
    if (norm && 16 * threadIdx.x < width) prefetch_l2(norm + 16 * threadIdx.x, 1);
    await_previous_kernel();
    release_next_kernel();
    const Place* places = (const Place*)table + token * top_k;
    if (threadIdx.x < top_k) prefetch_l1(places + threadIdx.x);
    stage_token([&](int i) { return load_within(x + (int64_t)token * width, i, width); }, width, norm, epsilon,
                token_scales + token,
                [&](const Piece& piece) {
#pragma unroll 4
                    for (int slot = 0; slot < top_k; slot++) store_at(piece, places[slot], staged, width);
                });
}

// A block a pair, which gates its products [rows, 2, inner] and stages the result.
KERNEL void MAX_THREADS(1024)
    stage_gated(const float* products, int inner, const float* token_scales, OPTIONAL const float* gate_bias,
                OPTIONAL const float* up_bias, const int* ids, const int4* table, int top_k, uint8_t* staged,
                float* pair_scales) {
    int pair = blockIdx.x;
    release_next_kernel();
    await_previous_kernel();
    Place place = ((const Place*)table)[pair];
    float scale = token_scales[pair / top_k];
    int64_t biases = (int64_t)ids[pair] * inner;
    if (place.row < 0) return;
    products += (int64_t)place.row * 2 * inner;
    auto load = [&](int i) {
        float4 gate =
            load_within(products, i, inner) * scale + load_within(gate_bias + biases, i, gate_bias ? inner : 0);
        float4 up =
            load_within(products + inner, i, inner) * scale + load_within(up_bias + biases, i, up_bias ? inner : 0);
        auto gated = [&](float gate, float up) { return apply_gate(gate, up, ACTIVATION); }; // zeros give zero
        return float4{gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
    };
    stage_token(load, inner, nullptr, 0, pair_scales + pair,
                [&](const Piece& piece) { store_at(piece, place, staged, inner); });
}

// The weighted sum of each token's products [rows, width]. The grid is [tokens, columns / 4].
// `shared` is weighted too, if there are `gates`: its logits, `stride` apart.
KERNEL void MAX_THREADS(256)
    combine(const float* products, int width, const float* pair_scales, OPTIONAL const float* bias, const int* ids,
            const float* scores, const int4* table, int top_k, OPTIONAL const float* shared,
            OPTIONAL const float* gates, int stride, OPTIONAL const float* residual, float* out) {
    int token = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    int64_t start = (int64_t)token * width;
    release_next_kernel();
    await_previous_kernel();
    if (column >= width) return;
    float4 addend = load_within(residual + start, column, residual ? width : 0);
    float4 sum =
        load_within(shared + start, column, shared ? width : 0) * (gates ? sigmoid(gates[(int64_t)token * stride]) : 1);
#pragma unroll 4
    for (int pair = token * top_k; pair < (token + 1) * top_k; pair++) {
        int64_t row = ((const Place*)table)[pair].row, expert = ids[pair];
        float scale = pair_scales[pair], score = scores[pair];
        float4 product = load_within(products + row * width, column, row < 0 ? 0 : width);
        float4 biases = load_within(bias + expert * width, column, row < 0 || !bias ? 0 : width);
        sum = sum + (product * (row < 0 ? 0 : scale) + biases) * (row < 0 ? 0 : score);
    }
    store_within(out + start, column, width, sum + addend);
}
