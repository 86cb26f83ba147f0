// `linear` for few tokens, or on a CPU: products of ROWS rows by TOKENS tokens, with an optional RMS norm before.
// With TEAM, a block shares the inputs between its threads; without, each thread is on its own. The formats are
// constants where speed matters more than the number of compilations.
// variants: T=float TOKENS=1 ROWS=8 TEAM=1 RAGGED=0 FORMAT0=11 FORMAT1=11 FORMAT2=13
// variants: T=half TOKENS=4 ROWS=4 TEAM=1 RAGGED=1 FORMAT0=1 FORMAT1=1 FORMAT2=1
#include "linear.cuh"

#ifndef FORMAT0
#define FORMAT0 (formats & 15)
#define FORMAT1 (formats >> 4 & 15)
#define FORMAT2 (formats >> 8)
#define ANY_FORMAT
#endif

#define HALF (ROWS / 2)
#define SUMS ((ROWS + 1) * TOKENS) // the last row is x's own squares
#define MAX_TEAM 256

DEVICE void multiply(Sum* sums, Bytes x, int tokens, int width, GLOBAL const float* norm, Share share, Bytes a,
                     int a_format, Bytes b, int b_format) {
    uint apart = twin_distance(a_format), pairs = (width + 2 * RUN - 1) / (2 * RUN);
    for (uint pair = TEAM ? threadIdx.x : 0; pair < pairs; pair += TEAM ? blockDim.x : 1) {
        uint start = (pair * RUN & -apart) * 2 | (pair * RUN & (apart - 1));
#ifdef ANY_FORMAT
#pragma unroll 1
#else
#pragma unroll
#endif
        for (int twin = 0; twin < 2; twin++) {
            uint column = start | twin * apart;
            Run inputs[TOKENS];
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
                inputs[t] = run_at(X_FORMAT, row_of(x, X_FORMAT, t, tokens, width), column, width, RAGGED);
                if (!norm) continue;
                sums[ROWS * TOKENS + t] = add_products(sums[ROWS * TOKENS + t], inputs[t], inputs[t]);
                inputs[t] = times(inputs[t], run_at(F32, (Bytes)norm, column, width, RAGGED));
            }
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                int format = r < HALF ? a_format : b_format, row = r < HALF ? share.first + r : share.second + r - HALF;
                Run weights =
                    run_at(format, row_of(r < HALF ? a : b, format, row, share.rows, width), column, width, RAGGED);
#pragma unroll
                for (int t = 0; t < TOKENS; t++)
                    sums[r * TOKENS + t] = add_products(sums[r * TOKENS + t], weights, inputs[t]);
            }
        }
    }
}

KERNEL MAX_THREADS(MAX_TEAM) void linear_rows(GLOBAL const T* x, int tokens, int width,
                                              OPTIONAL GLOBAL const float* norm, float epsilon, GLOBAL const void* w0,
                                              OPTIONAL GLOBAL const void* w1, OPTIONAL GLOBAL const void* w2, int rows0,
                                              int rows1, int rows2, int formats, OPTIONAL GLOBAL const float* bias,
                                              int activation, int gated, OPTIONAL GLOBAL const T* residual,
                                              GLOBAL T* out, int columns) {
    // Neighbours take the same rows, which then come from the cache.
    int groups = (tokens + TOKENS - 1) / TOKENS;
    uint job = TEAM ? blockIdx.x : thread_index();
    int top = job % groups * TOKENS;
    Share share = share_of(job / groups, HALF, gated, rows0, rows1, rows2);
    if (!TEAM && share.first >= share.rows) return;

    Sum sums[SUMS];
#pragma unroll
    for (int i = 0; i < SUMS; i++) sums[i] = no_sum();
    Bytes inputs = (Bytes)(x + (int64_t)top * width);
    Bytes a = (Bytes)(share.which == 0 ? w0 : share.which == 1 ? w1 : w2), b = gated ? (Bytes)w1 : a;
#define MULTIPLY(a_format, b_format) multiply(sums, inputs, tokens - top, width, norm, share, a, a_format, b, b_format)
#ifdef ANY_FORMAT
    int format = formats >> 4 * share.which & 15;
    MULTIPLY(format, gated ? FORMAT1 : format);
#else
    if (FORMAT1 != FORMAT0 && gated)
        MULTIPLY(FORMAT0, FORMAT1);
    else if (FORMAT1 != FORMAT0 && share.which == 1)
        MULTIPLY(FORMAT1, FORMAT1);
    else if (FORMAT2 != FORMAT0 && share.which == 2)
        MULTIPLY(FORMAT2, FORMAT2);
    else
        MULTIPLY(FORMAT0, FORMAT0);
#endif

#if TEAM
    SHARED float parts[SUMS][MAX_TEAM + 8];
    SHARED float eighths[SUMS][8];
    SHARED float totals[SUMS];
#pragma unroll
    for (int i = 0; i < SUMS; i++) parts[i][threadIdx.x] = total_of(sums[i]);
    __syncthreads();
    for (int i = threadIdx.x; i < SUMS * 8; i += blockDim.x) {
        float sum = 0;
        for (int thread = i % 8; thread < blockDim.x; thread += 8) sum += parts[i / 8][thread];
        eighths[i / 8][i % 8] = sum;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < SUMS; i += blockDim.x) {
        float sum = 0;
        for (int part = 0; part < 8; part++) sum += eighths[i][part];
        totals[i] = sum;
    }
    __syncthreads();
#else
    float totals[SUMS];
#pragma unroll
    for (int i = 0; i < SUMS; i++) totals[i] = total_of(sums[i]);
#endif

    for (int i = TEAM ? threadIdx.x : 0; i < HALF * TOKENS; i += TEAM ? blockDim.x : 1) {
        int t = i % TOKENS;
        float scale = norm ? rsqrtf(totals[ROWS * TOKENS + t] / width + epsilon) : 1;
        if (top + t < tokens)
            finish(scale * totals[i], scale * totals[HALF * TOKENS + i], share, i / TOKENS, bias, activation, gated,
                   residual, out, (int64_t)(top + t) * columns);
    }
}
