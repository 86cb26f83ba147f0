// `linear` for few tokens on a GPU, with an RMS norm before if NORM. A block multiplies TOKENS tokens by LANES * ROWS
// rows. Each LANES neighbouring threads read the same slice of the inputs, and each of them keeps sums for ROWS rows.
// variants: T=float TOKENS=1,4 LANES=2 NORM=1 RAGGED=0 FORMAT0=12 FORMAT1=12 FORMAT2=14
// variants: T=half TOKENS=4 LANES=4 NORM=0 RAGGED=1 FORMAT0=1 FORMAT1=1 FORMAT2=1
#include "linear.cuh"

#define MAX_TEAM 256
#define ROWS 4 // as in linear_portable.py
#define HALF (LANES * ROWS / 2)
#define SQUARES (ROWS * TOKENS) // where x's own squares are among a thread's sums, after those of the rows
#define SUMS (SQUARES + NORM * TOKENS)
#define PARTS 16 // to which each sum is first reduced
#define PITCH (MAX_TEAM + PARTS)
#define LANE (threadIdx.x % LANES)
#define SLICE (threadIdx.x / LANES)

#define FORMAT(r) ((r) % 2 ? b_format : a_format) // a thread's rows come from the two halves by turns

#if TOKENS == 1
// A thread takes two vectors at once, the twins that share their bytes.
DEVICE void add_rows(float* sums, GLOBAL const T* x, Group group, int width, Bytes norm, Bytes* rows, int a_format,
                     int b_format) {
    uint apart = twin_distance(a_format);
#pragma unroll 1
    for (uint done = 0; done * 2 < width; done += blockDim.x / LANES * VEC) {
        bool idle = (done + SLICE * VEC) * 2 >= width;
        uint at = idle ? 0 : done + SLICE * VEC, start = (at & -apart) * 2 | (at & (apart - 1) & -VEC);
        Coded codes[2][ROWS];
#pragma unroll
        for (int i = 0; i < 2 * ROWS; i++)
            if (FORMAT(i) > BFLOAT16)
                codes[i / ROWS][i % ROWS] = coded_at(FORMAT(i), rows[i % ROWS], start | i / ROWS * apart);
        __syncthreads(); // or the compiler spaces those loads out, and each row waits for memory in turn
        if (idle) continue;
#pragma unroll
        for (int twin = 0; twin < 2; twin++) {
            uint column = start | twin * apart;
            Vec16 inputs = vec_at(X_FORMAT, token_of(x, group, 0, width), column, width, RAGGED);
            if (NORM) sums[SUMS - 1] += dot_of(inputs, inputs);
            if (NORM) inputs = times(inputs, vec_at(FLOAT32, norm, column, width, RAGGED));
            float values[VEC], sum = 0;
            spill(inputs, values);
#pragma unroll
            for (int i = 0; i < VEC; i++) sum += values[i];
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                sums[r] += FORMAT(r) > BFLOAT16 ? dot_of_coded(codes[twin][r], inputs, sum)
                                                : dot_of(vec_at(FORMAT(r), rows[r], column, width, RAGGED), inputs);
        }
    }
}
#else
DEVICE void add_rows(float* sums, GLOBAL const T* x, Group group, int width, Bytes norm, Bytes* rows, int a_format,
                     int b_format) {
#pragma unroll 1
    for (uint column = SLICE * VEC; column < width; column += blockDim.x / LANES * VEC) {
        Vec16 weights[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) weights[r] = vec_at(FORMAT(r), rows[r], column, width, RAGGED);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            Vec16 inputs = vec_at(X_FORMAT, token_of(x, group, t, width), column, width, RAGGED);
            if (NORM) inputs = times(inputs, vec_at(FLOAT32, norm, column, width, RAGGED));
#pragma unroll
            for (int r = 0; r < ROWS; r++) sums[t * ROWS + r] += dot_of(weights[r], inputs);
        }
    }
}
#endif

DEVICE void multiply(float* sums, GLOBAL const T* x, Group group, int width, Bytes norm, Share share, Bytes a,
                     int a_format, Bytes b, int b_format) {
    Bytes rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        int row = (r % 2 ? share.second : share.first) + r / 2 * LANES + LANE;
        rows[r] = row_of(r % 2 ? b : a, FORMAT(r), row, share.rows, width);
    }
    add_rows(sums, x, group, width, norm, rows, a_format, b_format);
}

// With several tokens, this is cheaper than every lane squaring the inputs that it multiplies.
DEVICE void add_squares(float* sums, GLOBAL const T* x, Group group, int width) {
    for (uint at = threadIdx.x * VEC; at < width; at += blockDim.x * VEC) {
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            Vec16 inputs = vec_at(X_FORMAT, token_of(x, group, t, width), at, width, RAGGED);
            sums[t] += dot_of(inputs, inputs);
        }
    }
}

DEVICE float total(LOCAL const float* parts, int step) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PARTS; i += step) sum += parts[i];
    return sum;
}

KERNEL MAX_THREADS(MAX_TEAM) void linear_teams(LINEAR_PARAMETERS, OPTIONAL GLOBAL const float* norm, float epsilon) {
    SHARED float staged[SUMS * PITCH];
    SHARED float parts[SUMS][PARTS];
    // Neighbours take the same rows, which then come from the cache.
    uint groups = (tokens + TOKENS - 1) / TOKENS;
    Group group = group_at(table, first_expert, experts, top_k, blockIdx.x % groups, TOKENS, tokens);
    if (group.top >= group.end) return;
    Share share = share_of(blockIdx.x / groups, HALF, gated, rows0, rows1, rows2);

    // The first threads each store row i of both halves for token t. Their residuals arrive meanwhile.
    int i = threadIdx.x % HALF, t = threadIdx.x / HALF, stores = t < min(TOKENS, group.end - group.top);
    int64_t line = (int64_t)(group.top + t) * columns;
    float2 residuals = stores ? residuals_of(share, i, gated, residual, line) : make_float2(0, 0);

    float sums[SUMS] = {0};
    GLOBAL const void *a = share.which == 0 ? w0 : share.which == 1 ? w1 : w2, *b = gated ? w1 : a;
#define MATRIX(stack, format) matrix_of(stack, format, group.expert, share.rows, width), format
#define MULTIPLY(first, second) multiply(sums, x, group, width, (Bytes)norm, share, MATRIX(a, first), MATRIX(b, second))
    WITH_CONSTANT_FORMATS(MULTIPLY);
    if (NORM && TOKENS > 1) add_squares(sums + SQUARES, x, group, width);

#pragma unroll
    for (int sum = 0; sum < SUMS; sum++) staged[sum * PITCH + threadIdx.x] = sums[sum];
    __syncthreads();
    for (int sum = threadIdx.x / PARTS; sum < SUMS; sum += blockDim.x / PARTS) {
        float part = 0;
#pragma unroll 4
        for (int thread = threadIdx.x % PARTS; thread < blockDim.x; thread += PARTS)
            part += staged[sum * PITCH + thread];
        parts[sum][threadIdx.x % PARTS] = part;
    }
    __syncthreads();

    if (!stores) return;
    float scale = NORM ? rsqrtf(total(parts[NORM * SQUARES + t], TOKENS == 1 ? LANES : 1) / width + epsilon) : 1;
    LOCAL const float* mine = parts[t * ROWS + i / LANES * 2] + i % LANES;
    float2 results = finished(scale * total(mine, LANES), scale * total(mine + PARTS, LANES), share, i, group.expert,
                              bias, up_bias, activation, gated);
    store_sums(results, residuals, share, i, gated, out, line);
}
