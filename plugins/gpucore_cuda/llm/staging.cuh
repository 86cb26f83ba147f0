// How a token becomes float16, in the order in which matmul.cuh multiplies it.
#pragma once
#include "tiles.cuh"

// Elements i to i + 3, with zeros from `size` on. With VECTORS, every row is whole aligned float4s.
DEVICE float4 load_within(const float* p, int i, int size) {
    if (VECTORS) return i < size ? *(const float4*)(p + i) : float4{};
    return {i < size ? p[i] : 0, i + 1 < size ? p[i + 1] : 0, i + 2 < size ? p[i + 2] : 0, i + 3 < size ? p[i + 3] : 0};
}

DEVICE void store_within(float* p, int i, int size, float4 values) {
    if (VECTORS)
        *(float4*)(p + i) = values;
    else
        UNROLL for (int j = 0; j < 4; j++) if (i + j < size) p[i + j] = (&values.x)[j];
}

// A thread's two chunks of a token, which are two apart. Chunk q of a slab holds pair q of each of its four runs.
struct Piece {
    int slab, chunk;
    uint4 first, second;

    // As the token at `place` in a tile of so many `tokens`, whose slabs are each `swizzled`.
    METHOD void store(uint8_t* tile, int place, int tokens) const {
        uint8_t* start = tile + slab * tokens * SLAB * 2;
        *(uint4*)(start + swizzled(place, chunk, tokens)) = first;
        *(uint4*)(start + swizzled(place, chunk + 2, tokens)) = second;
    }
};

// A block's token, times the norm's weight, becomes float16 pieces and a scale, which takes in the norm's divisor.
// `load(i)` gives its elements i to i + 3, with zeros from `inputs` on.
template <class Load, class Store>
DEVICE void stage_token(Load load, int inputs, const float* norm, float epsilon, float* scale, Store store) {
    SHARED float scratch[2][32];
    int slabs = ceil_div(inputs, SLAB), lane = lane_index();
    float4 runs[4] = {};
    float squares = 0, largest = 0;
    auto read = [&](int piece) {
        int first = piece / 8 * SLAB + piece % 8 * 4;
        UNROLL for (int t = 0; t < 4; t++) runs[t] = load(first + 32 * t);
        float4 weights[4];
        UNROLL for (int t = 0; t < 4; t++) weights[t] = load_within(norm, first + 32 * t, norm ? inputs : 0);
        UNROLL for (int t = 0; t < 4; t++) {
            squares += sum_of_squares(runs[t]);
            if (norm) runs[t] = runs[t] * weights[t];
            largest = fmaxf(largest, magnitude(runs[t]));
        }
    };
    int piece = threadIdx.x;
    for (; piece < slabs * 8; piece += blockDim.x) read(piece);
    squares = warp_sum(squares), largest = warp_max_magnitude(largest);
    if (!lane) scratch[0][threadIdx.x / 32] = squares, scratch[1][threadIdx.x / 32] = largest;
    __syncthreads();
    bool counted = lane < blockDim.x / 32;
    float total = warp_sum(counted ? scratch[0][lane] : 0);
    Headroom room(warp_max_magnitude(counted ? scratch[1][lane] : 0));
    if (!threadIdx.x) *scale = room.inverse * (norm ? rsqrtf(total / inputs + epsilon) : 1);

    for (piece = threadIdx.x; piece - lane < slabs * 8; piece += blockDim.x) {
        if (slabs * 8 > blockDim.x) read(piece); // else it is still in registers
        // Neighbours swap a chunk, so that each store fills whole sectors of 32 bytes.
        uint first[4], second[4], right = piece % 2;
        UNROLL for (int t = 0; t < 4; t++) {
            float4 v = runs[t] * room.gain;
            uint even = pair_of(v.x, v.y), odd = pair_of(v.z, v.w),
                 other = __shfl_xor_sync(ALL_LANES, right ? even : odd, 1);
            first[t] = right ? other : even, second[t] = right ? odd : other;
        }
        if (piece < slabs * 8)
            store(Piece{piece / 8,
                        piece % 8 * 2 - piece % 2,
                        {first[0], first[1], first[2], first[3]},
                        {second[0], second[1], second[2], second[3]}});
    }
}
