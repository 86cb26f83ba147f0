// The passes of `linear` before and after its products.
// targets: sm_75+
// variants: VECTORS=1
#include "epilogue.cuh"
#include "staging.cuh"

// A block a token. `staged` is [token tiles, slabs].
KERNEL void MAX_THREADS(1024) stage(const float* x, int inputs, OPTIONAL const float* norm, float epsilon,
                                    uint8_t* staged, float* scales, int tile_tokens) {
    int token = blockIdx.x;
    x += (int64_t)token * inputs;
    staged += (int64_t)(token / tile_tokens) * ceil_div(inputs, SLAB) * tile_tokens * SLAB * 2;
    release_next_kernel();
    if (norm && 16 * threadIdx.x < inputs) prefetch_l2(norm + 16 * threadIdx.x, 1);
    await_previous_kernel();
    stage_token([&](int i) { return load_within(x, i, inputs); }, inputs, norm, epsilon, scales + token,
                [&](const Piece& piece) { piece.store(staged, token % tile_tokens, tile_tokens); });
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
