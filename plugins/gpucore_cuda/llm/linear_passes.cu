// The passes of `linear` before and after its products.
// targets: sm_75+
// variants: VECTORS=1
#include "epilogue.cuh"

constexpr int SLAB = 128;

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

// A block a token: x times the norm's weight becomes float16 and a scale, which takes in the norm's divisor.
// `staged` is [token tiles, slabs], each `swizzled`. Chunk q of a slab holds pair q of each of its four runs.
KERNEL void MAX_THREADS(1024) stage(const float* x, int inputs, OPTIONAL const float* norm, float epsilon,
                                    uint8_t* staged, float* scales, int tile_tokens) {
    SHARED float scratch[2][32];
    int slabs = ceil_div(inputs, SLAB), token = blockIdx.x, lane = lane_index();
    x += (int64_t)token * inputs;
    staged += (int64_t)(token / tile_tokens) * slabs * tile_tokens * SLAB * 2;
    release_next_kernel();
    if (norm && 16 * threadIdx.x < inputs) prefetch_l2(norm + 16 * threadIdx.x, 1);
    await_previous_kernel();

    float4 runs[4];
    float squares = 0, largest = 0;
    auto read = [&](int piece) {
        int first = piece / 8 * SLAB + piece % 8 * 4;
        UNROLL for (int t = 0; t < 4; t++) runs[t] = load_within(x, first + 32 * t, inputs);
        float4 weights[4];
        UNROLL for (int t = 0; t < 4; t++) weights[t] = load_within(norm, first + 32 * t, norm ? inputs : 0);
        UNROLL for (int t = 0; t < 4; t++) {
            float4 weight = norm ? weights[t] : float4{1, 1, 1, 1};
            squares += sum_of_squares(runs[t]), runs[t] = runs[t] * weight,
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
    if (!threadIdx.x) scales[token] = room.inverse * (norm ? rsqrtf(total / inputs + epsilon) : 1);

    // Backwards, since the last piece is still in registers.
    for (bool held = true; (piece -= blockDim.x) >= 0; held = false) {
        if (!held) read(piece);
        uint even[4], odd[4];
        UNROLL for (int t = 0; t < 4; t++) {
            float4 v = runs[t] * room.gain;
            even[t] = pair_of(v.x, v.y), odd[t] = pair_of(v.z, v.w);
        }
        uint8_t* slab = staged + piece / 8 * tile_tokens * SLAB * 2;
        *(uint4*)(slab + swizzled(token % tile_tokens, piece % 8 * 2, tile_tokens)) = {even[0], even[1], even[2],
                                                                                       even[3]};
        *(uint4*)(slab + swizzled(token % tile_tokens, piece % 8 * 2 + 1, tile_tokens)) = {odd[0], odd[1], odd[2],
                                                                                           odd[3]};
    }
}

// Adds up split-K products [splits, tokens, width or twice that], and applies the epilogue.
// The grid is [tokens, columns].
KERNEL void reduce_splits(const float* products, int splits, OPTIONAL const float* bias, int activation, int gated,
                          OPTIONAL const float* residual, float* out, int width) {
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (column >= width) return;
    int64_t at = (int64_t)blockIdx.x * width + column;
    float product = 0, up = 0, addend = residual ? residual[at] : 0;
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
        const float* part = products + ((int64_t)split * gridDim.x + blockIdx.x) * (width << gated) + column;
        product += *part;
        if (gated) up += part[width];
    }
    out[at] = Epilogue(bias, activation, gated, column, width, true)(product, up, addend);
}

// A block a token: out = residual + the RMS norm of x.
KERNEL void MAX_THREADS(1024)
    norm_add(const float* x, const float* norm, float epsilon, OPTIONAL const float* residual, float* out, int width) {
    SHARED float scratch[32];
    int64_t row = (int64_t)blockIdx.x * width;
    int first = 4 * threadIdx.x, stride = 4 * blockDim.x;
    release_next_kernel();
    if (first < width) prefetch_l2(norm + first, 1);
    await_previous_kernel();

    // All that most rows need is read at once.
    float4 values, weights, addends;
    auto read = [&](int i) {
        values = load_within(x + row, i, width), weights = load_within(norm, i, width);
        addends = load_within(residual + row, i, residual ? width : 0);
    };
    read(first);
    float squares = sum_of_squares(values);
#pragma unroll 1
    for (int i = first + stride; i < width; i += stride) squares += sum_of_squares(load_within(x + row, i, width));
    squares = warp_sum(squares);
    if (!lane_index()) scratch[threadIdx.x / 32] = squares;
    __syncthreads();
    float total = warp_sum(lane_index() < blockDim.x / 32 ? scratch[lane_index()] : 0);
    float rms = rsqrtf(__fdividef(total, width) + epsilon);
#pragma unroll 1
    for (int i = first; i < width; i += stride) {
        if (i > first) read(i);
        store_within(out + row, i, width, values * weights * rms + addends);
    }
}
