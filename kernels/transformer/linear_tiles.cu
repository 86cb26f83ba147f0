// `linear` for many tokens on a GPU. A block multiplies TOKENS tokens by ROWS rows, from slabs 32 deep that it expands
// to floats in shared memory. Each thread keeps sums for every 16th token, and four rows from each half.
// variants: T=float TOKENS=32,128 RAGGED=0 FORMAT0=12 FORMAT1=12 FORMAT2=12
// variants: T=half TOKENS=32 RAGGED=1 FORMAT0=1 FORMAT1=1 FORMAT2=1
#include "linear.cuh"

#ifndef THREADS
#define THREADS 128
#endif
#define ROWS (THREADS / 2) // since each thread fetches one vector of a row's slab
#define HALF (ROWS / 2)
#define DEPTH (2 * VEC)
#define EACH (TOKENS / 16)              // tokens for which a thread keeps sums
#define FETCHED (TOKENS * 8 / THREADS)  // tokens of which it fetches four inputs
#define STORED (DEPTH * HALF / THREADS) // tokens, of each 32, whose results it stores

typedef struct {
    float4 inputs[FETCHED];
    Vec16 weights;
} Fetched;

DEVICE float4 four_inputs(GLOBAL const T* token, int at, int width) {
    if (!RAGGED) return sizeof(T) == 4 ? *(GLOBAL const float4*)(token + at) : load4(token, at);
    return make_float4(at < width ? load(token, at) : 0, at + 1 < width ? load(token, at + 1) : 0,
                       at + 2 < width ? load(token, at + 2) : 0, at + 3 < width ? load(token, at + 3) : 0);
}

// Inputs lie by tokens, in fours that are swizzled so that neighbouring tokens' fall in different banks.
DEVICE int place_of(int token, int four) { return token * DEPTH + (four ^ token % 4) * 4; }

DEVICE void take_four(LOCAL const float* place, float* values) {
    float4 four = *(LOCAL const float4*)place;
    values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
}

// Pairs of neighbouring threads read the same weights, and pairs of pairs the same inputs, which halves the traffic.
DEVICE uint first_token() { return threadIdx.x / (ROWS / 4) * 2 + threadIdx.x % 2; }
DEVICE uint first_row() { return threadIdx.x / 2 % (ROWS / 8) * 4; }

DEVICE void add_four_deep(float* sums, LOCAL const float* inputs, LOCAL const float* weights, int four) {
    float a[EACH][4], b[8];
#pragma unroll
    for (int t = 0; t < EACH; t++) take_four(inputs + place_of(first_token(), four) + 16 * t * DEPTH, a[t]);
#pragma unroll
    for (int k = 0; k < 4; k++) {
        LOCAL const float* line = weights + (4 * four + k) * ROWS + first_row();
        take_four(line, b), take_four(line + HALF, b + 4);
#pragma unroll
        for (int i = 0; i < 8 * EACH; i++) sums[i] += a[i / 8][k] * b[i % 8];
    }
}

DEVICE Fetched fetch(GLOBAL const T* x, Group group, int width, Bytes row, int a_format, int b_format, int start) {
    Fetched fetched;
    uint column = start + threadIdx.x / ROWS * VEC;
    if (a_format == b_format || threadIdx.x % ROWS < HALF)
        fetched.weights = vec_at(a_format, row, column, width, RAGGED);
    else
        fetched.weights = vec_at(b_format, row, column, width, RAGGED);
#pragma unroll
    for (int i = 0; i < FETCHED; i++) {
        Bytes token = token_of(x, group, threadIdx.x / 8 + i * THREADS / 8, width);
        fetched.inputs[i] = four_inputs((GLOBAL const T*)token, start + threadIdx.x % 8 * 4, width);
    }
    return fetched;
}

DEVICE void stage(Fetched fetched, LOCAL float* inputs, LOCAL float* weights) {
    float values[VEC];
    spill(fetched.weights, values);
#pragma unroll
    for (int i = 0; i < VEC; i++) weights[(threadIdx.x / ROWS * VEC + i) * ROWS + threadIdx.x % ROWS] = values[i];
#pragma unroll
    for (int i = 0; i < FETCHED; i++)
        *(LOCAL float4*)(inputs + place_of(threadIdx.x / 8, threadIdx.x % 8) + i * THREADS / 8 * DEPTH) =
            fetched.inputs[i];
}

// Other blocks hide the wait for each slab. Fetching it ahead is slower, since its registers leave room for fewer.
DEVICE void multiply(float* sums, LOCAL float* inputs, LOCAL float* weights, GLOBAL const T* x, Group group, int width,
                     Share share, Bytes a, int a_format, Bytes b, int b_format) {
    int mine = threadIdx.x % HALF;
    Bytes row = threadIdx.x % ROWS < HALF ? row_of(a, a_format, share.first + mine, share.rows, width)
                                          : row_of(b, b_format, share.second + mine, share.rows, width);
    for (int start = 0; start < width; start += DEPTH) {
        Fetched next = fetch(x, group, width, row, a_format, b_format, start);
        __syncthreads();
        stage(next, inputs, weights);
        __syncthreads();
#pragma unroll 1
        for (int four = 0; four < DEPTH / 4; four += 4) {
#pragma unroll
            for (int j = 0; j < 4; j++) add_four_deep(sums, inputs, weights, four + j);
        }
    }
    __syncthreads();
}

KERNEL MAX_THREADS(THREADS) void linear_tiles(LINEAR_PARAMETERS) {
    SHARED float inputs[TOKENS * DEPTH];
    SHARED float weights[DEPTH * ROWS];
    uint groups = (tokens + TOKENS - 1) / TOKENS;
    Group group = group_at(table, first_expert, experts, top_k, blockIdx.x % groups, TOKENS, tokens);
    if (group.top >= group.end) return;
    Share share = share_of(blockIdx.x / groups, HALF, gated, rows0, rows1, rows2);

    float sums[8 * EACH] = {0};
    GLOBAL const void *a = share.which == 0 ? w0 : share.which == 1 ? w1 : w2, *b = gated ? w1 : a;
#define MATRIX(stack, format) matrix_of(stack, format, group.expert, share.rows, width), format
#define MULTIPLY(first, second)                                                                                        \
    multiply(sums, inputs, weights, x, group, width, share, MATRIX(a, first), MATRIX(b, second))
    WITH_CONSTANT_FORMATS(MULTIPLY);

    // Through shared memory, 32 tokens at a time, so that neighbouring threads store neighbouring results.
    int i = threadIdx.x % HALF, t = threadIdx.x / HALF;
#pragma unroll 1
    for (int done = 0; done < min(TOKENS, group.end - group.top); done += DEPTH) {
#pragma unroll
        for (int j = 0; j < 8 * EACH; j++)
            if (j / 16 == done / DEPTH)
                weights[(first_token() + j / 8 % 2 * 16) * ROWS + j / 4 % 2 * HALF + first_row() + j % 4] = sums[j];
        __syncthreads();
        LOCAL float* mine = weights + t * ROWS + i;
#pragma unroll 1
        for (int at = 0; at < DEPTH * ROWS; at += 4 * ROWS) {
            float2 results =
                finished(mine[at], mine[at + HALF], share, i, group.expert, bias, up_bias, activation, gated);
            mine[at] = results.x, mine[at + HALF] = results.y;
        }
        // All residuals are read first, since each might otherwise wait for the store before it.
        int top = group.top + done + t;
        float2 residuals[STORED];
#pragma unroll
        for (int j = 0; j < STORED; j++)
            if (top + 4 * j < group.end)
                residuals[j] = residuals_of(share, i, gated, residual, (int64_t)(top + 4 * j) * columns);
#pragma unroll
        for (int j = 0; j < STORED; j++)
            if (top + 4 * j < group.end)
                store_sums(make_float2(mine[4 * j * ROWS], mine[4 * j * ROWS + HALF]), residuals[j], share, i, gated,
                           out, (int64_t)(top + 4 * j) * columns);
        __syncthreads();
    }
}
