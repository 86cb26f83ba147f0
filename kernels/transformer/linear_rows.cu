// `linear` for few tokens, or on a CPU: a share of rows times TOKENS tokens, with an optional RMS norm before.
// With TEAM, a block takes the share and divides the inputs between its threads; without, each thread has its own.
// The formats are constants where speed matters more than the number of compilations.
// variants: T=float TOKENS=1,4 TEAM=1 RAGGED=0 FORMAT0=12 FORMAT1=12 FORMAT2=14
// variants: T=half TOKENS=4 TEAM=1 RAGGED=1 FORMAT0=1 FORMAT1=1 FORMAT2=1
#include "linear.cuh"

#define MAX_TEAM 128
#define TWINS (TEAM && TOKENS == 1 ? 2 : 1) // vectors that a thread takes at once; two share their bytes
#define ROWS 2                              // that it takes at once, one from each half
#define SQUARES(size) (2 * (size) * TOKENS) // where x's own squares are among the sums, after those of the rows

#if TEAM
#define MAX_SUMS (SQUARES(TOKENS == 1 ? 8 : 4) + TOKENS)
#define PITCH (MAX_TEAM + 8)
typedef LOCAL float* Sums;
DEVICE void keep(Sums sums, int i, Sum sum) { sums[i * PITCH] += total_of(sum); }
DEVICE Sum so_far(Sums sums, int i) { return zero_sum(); }
#else
#define MAX_SUMS (SQUARES(1) + TOKENS)
typedef Sum* Sums;
DEVICE void keep(Sums sums, int i, Sum sum) { sums[i] = sum; }
DEVICE Sum so_far(Sums sums, int i) { return sums[i]; }
#endif

// Starts rows on their way from memory, since a thread has registers to ask for only a few at once.
DEVICE void prefetch_rows(Bytes matrix, int format, int first, int count, int rows, int width) {
#ifdef HAS_PTX
    Bytes start = row_of(matrix, format, first, rows, width);
    int bytes = min(count, rows - first) * (int)bytes_of(format, width);
    for (int at = threadIdx.x * 128; at < bytes; at += blockDim.x * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
#endif
}

DEVICE void multiply(Sums sums, Bytes x, int tokens, int width, GLOBAL const float* norm, Share share, int size,
                     Bytes a, int a_format, Bytes b, int b_format) {
    prefetch_rows(a, a_format, share.first, size, share.rows, width);
    prefetch_rows(b, b_format, share.second, size, share.rows, width);
    uint apart = twin_distance(a_format), stride = TEAM ? blockDim.x * VEC : VEC;
    for (uint at = TEAM ? threadIdx.x * VEC : 0; at * TWINS < width; at += stride) {
        uint start = TWINS == 1 ? at : (at & -apart) * 2 | (at & (apart - 1) & -VEC);
        Vec16 inputs[TWINS * TOKENS];
#pragma unroll
        for (int i = 0; i < TWINS * TOKENS; i++) {
            Bytes token = row_of(x, X_FORMAT, i / TWINS, tokens, width);
            inputs[i] = vec_at(X_FORMAT, token, start | i % TWINS * apart, width, RAGGED);
        }
        if (norm) {
#pragma unroll
            for (int i = 0; i < TWINS * TOKENS; i++) {
                int squares = SQUARES(size) + i / TWINS;
                keep(sums, squares, add_products(so_far(sums, squares), inputs[i], inputs[i]));
                inputs[i] = times(inputs[i], vec_at(FLOAT32, (Bytes)norm, start | i % TWINS * apart, width, RAGGED));
            }
        }
#pragma unroll 1
        for (int done = 0; done < 2 * size; done += ROWS) {
            Sum some[ROWS * TOKENS];
#pragma unroll
            for (int i = 0; i < ROWS * TOKENS; i++) some[i] = so_far(sums, done * TOKENS + i);
#pragma unroll
            for (int i = 0; i < ROWS * TWINS; i++) {
                int r = i / TWINS, twin = i % TWINS, format = r ? b_format : a_format;
                int row = (r ? share.second : share.first) + done / 2;
                Bytes bytes = row_of(r ? b : a, format, row, share.rows, width);
                Vec16 weights = vec_at(format, bytes, start | twin * apart, width, RAGGED);
#pragma unroll
                for (int t = 0; t < TOKENS; t++)
                    some[r * TOKENS + t] = add_products(some[r * TOKENS + t], weights, inputs[t * TWINS + twin]);
            }
#pragma unroll
            for (int i = 0; i < ROWS * TOKENS; i++) keep(sums, done * TOKENS + i, some[i]);
        }
    }
}

KERNEL MAX_THREADS(MAX_TEAM) void linear_rows(GLOBAL const T* x, int tokens, int width, int half_rows,
                                              OPTIONAL GLOBAL const float* norm, float epsilon, GLOBAL const void* w0,
                                              OPTIONAL GLOBAL const void* w1, OPTIONAL GLOBAL const void* w2, int rows0,
                                              int rows1, int rows2, int formats, OPTIONAL GLOBAL const float* bias,
                                              int activation, int gated, OPTIONAL GLOBAL const T* residual,
                                              GLOBAL T* out, int columns, OPTIONAL GLOBAL const int* table,
                                              OPTIONAL GLOBAL const float* up_bias) {
    // Neighbours take the same rows, which then come from the cache.
    int groups = (tokens + TOKENS - 1) / TOKENS, size = TEAM ? half_rows : 1, count = SQUARES(size) + TOKENS;
    uint job = TEAM ? blockIdx.x : thread_index();
    Group group = group_at(table, job % groups, TOKENS, tokens);
    int top = group.top;
    if (top >= group.end) return;
    Share share = share_of(job / groups, size, gated, rows0, rows1, rows2);

#if TEAM
    SHARED float parts[MAX_SUMS * PITCH];
    SHARED float eighths[MAX_SUMS * 8];
    SHARED float totals[MAX_SUMS];
    Sums sums = parts + threadIdx.x;
    for (int i = 0; i < count; i++) sums[i * PITCH] = 0;
#else
    if (share.first >= share.rows) return;
    Sum sums[MAX_SUMS];
    for (int i = 0; i < count; i++) sums[i] = zero_sum();
#endif

    Bytes inputs = (Bytes)(x + (int64_t)top * width);
    GLOBAL const void *a = share.which == 0 ? w0 : share.which == 1 ? w1 : w2, *b = gated ? w1 : a;
#define MATRIX(stack, format) matrix_of(stack, format, group.expert, share.rows, width)
#define MULTIPLY(first, second)                                                                                        \
    multiply(sums, inputs, group.end - top, width, norm, share, size, MATRIX(a, first), first, MATRIX(b, second),      \
             second)
#ifndef FORMAT0
    int format = formats >> 8 * share.which & 255;
    MULTIPLY(format, gated ? formats >> 8 & 255 : format);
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
    __syncthreads();
    for (int i = threadIdx.x; i < count * 8; i += blockDim.x) {
        float sum = 0;
        for (int thread = i % 8; thread < blockDim.x; thread += 8) sum += parts[i / 8 * PITCH + thread];
        eighths[i] = sum;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        float sum = 0;
        for (int part = 0; part < 8; part++) sum += eighths[i * 8 + part];
        totals[i] = sum;
    }
    __syncthreads();
#else
    float totals[MAX_SUMS];
    for (int i = 0; i < count; i++) totals[i] = total_of(sums[i]);
#endif

    for (int i = TEAM ? threadIdx.x : 0; i < size * TOKENS; i += TEAM ? blockDim.x : 1) {
        int row = i / TOKENS, t = i % TOKENS;
        float scale = norm ? rsqrtf(totals[SQUARES(size) + t] / width + epsilon) : 1;
        if (top + t < group.end)
            store_epilogue(scale * totals[2 * row * TOKENS + t], scale * totals[(2 * row + 1) * TOKENS + t], share, row,
                           table != 0, group.expert, bias, up_bias, activation, gated, residual, out,
                           (int64_t)(top + t) * columns);
    }
}
