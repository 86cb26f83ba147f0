// out [count, rows] = the scores of queries [count, width] against vectors [rows, width], in float32.
// Within a kernel every pair is summed in the same order, so equal rows score exactly alike.
// variants: METRIC=DOT,L2,COSINE GROUP=4,32,256
// variants: METRIC=DOT,L2,COSINE TALL=1,2,4,8
#include "search.cuh"

// NaN where the sums may have overflowed or underflowed, for `mend_cosines` to find.
DEVICE float cosine(float dot, float squares, float other_squares) {
    bool sound = fminf(squares, other_squares) > 0x1p-80f && fmaxf(squares, other_squares) < 0x1p126f;
    return sound ? dot / sqrtf(squares) / sqrtf(other_squares) : NAN;
}

#ifdef GROUP
// For a few queries: GROUP threads a pair.
KERNEL void by_pair(GLOBAL const float* queries, GLOBAL const float* vectors, OPTIONAL GLOBAL const uint8_t* allowed,
                    int count, int64_t rows, int width, GLOBAL float* out) {
    SHARED float scratch[256];
    int64_t pair = thread_index() / GROUP, row = count == 1 ? pair : pair / count, query = pair - row * count;
    bool counts = row < rows && is_allowed(allowed, row);
    int mine = counts ? width : 0;
    GLOBAL const float *q = queries + query * mine, *x = vectors + row * mine;
    float score = group_sum(partial_score(q, x, mine, GROUP), GROUP, scratch);
#if METRIC == COSINE
    float squares = group_sum(partial_score(q, q, mine, GROUP), GROUP, scratch);
    score = cosine(score, squares, group_sum(partial_score(x, x, mine, GROUP), GROUP, scratch));
#endif
    if (row < rows && threadIdx.x % GROUP == 0) out[query * rows + row] = counts ? score : -INFINITY;
}
#else

#ifndef THREADS
#define THREADS 256
#endif
#define QUERIES (THREADS / 16 * TALL) // in a tile
#define LINES (THREADS / 4)           // of a slab, that a block fetches at once
#define WIDE 8
#define DEPTH 16
#define PITCH (16 * WIDE + 4)
#define FETCHES (16 * WIDE / LINES)

// Four columns of a row, with zeros beyond the matrix.
DEVICE float4 fetch(GLOBAL const float* matrix, int64_t rows, int width, int64_t row, int column) {
    int64_t at = row * width + column;
    int left = row < rows ? width - column : 0;
    if (left >= 4 && (size_t)(matrix + at) % 16) return load4(matrix, at);
    if (left >= 4) {
        int4 bits = load_with_line((GLOBAL const int4*)(matrix + at));
        return make_float4(__int_as_float(bits.x), __int_as_float(bits.y), __int_as_float(bits.z),
                           __int_as_float(bits.w));
    }
    return make_float4(left > 0 ? matrix[at] : 0, left > 1 ? matrix[at + 1] : 0, left > 2 ? matrix[at + 2] : 0, 0);
}

DEVICE void put_transposed(LOCAL float* slab, int row, int column, float4 v) {
    LOCAL float* at = slab + column * PITCH + row;
    at[0] = v.x, at[PITCH] = v.y, at[2 * PITCH] = v.z, at[3 * PITCH] = v.w;
}

// A thread's i-th row of the tile. They come in fours, and two neighbours share them, which halves a read's turns.
DEVICE int own_row(int i) { return i / 4 * 64 + threadIdx.x / 2 % 16 * 4 + i % 4; }

// For many: a block makes a tile of QUERIES by 16 WIDE rows, fetching one slab while they use the last.
KERNEL void MAX_THREADS(THREADS)
    by_tile(GLOBAL const float* RESTRICT queries, GLOBAL const float* RESTRICT vectors,
            OPTIONAL GLOBAL const uint8_t* allowed, int count, int64_t rows, int width, GLOBAL float* out) {
    SHARED float query_slab[DEPTH * PITCH];
    SHARED float row_slab[DEPTH * PITCH];
    int tiles = (count + QUERIES - 1) / QUERIES, top = blockIdx.x % tiles * QUERIES;
    int64_t left = (int64_t)(blockIdx.x / tiles) * 16 * WIDE;
    int down = (threadIdx.x / 32 * 2 + threadIdx.x % 2) * TALL, line = threadIdx.x / 4, column = threadIdx.x % 4 * 4;

    float sums[TALL][WIDE] = {{0}}, query_squares[TALL] = {0}, row_squares[WIDE] = {0};
    float4 next_queries[FETCHES], next_rows[FETCHES];
    for (int start = -DEPTH; start < width; start += DEPTH) {
#pragma unroll
        for (int i = 0; i < FETCHES; i++) {
            int ahead = start + DEPTH + column, at = line + LINES * i;
            if (at < QUERIES) next_queries[i] = fetch(queries, count, width, top + at, ahead);
            next_rows[i] = fetch(vectors, rows, width, left + at, ahead);
        }
        if (start >= 0)
#pragma unroll
            for (int k = 0; k < DEPTH; k++) {
                float q[TALL], x[WIDE];
                for (int i = 0; i < TALL; i++) q[i] = query_slab[k * PITCH + down + i];
                for (int j = 0; j < WIDE; j++) x[j] = row_slab[k * PITCH + own_row(j)];
                for (int i = 0; i < TALL; i++)
                    for (int j = 0; j < WIDE; j++) sums[i][j] = add_term(sums[i][j], q[i], x[j]);
#if METRIC == COSINE
                for (int i = 0; i < TALL; i++) query_squares[i] += q[i] * q[i];
                for (int j = 0; j < WIDE; j++) row_squares[j] += x[j] * x[j];
#endif
            }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < FETCHES; i++) {
            if (line + LINES * i < QUERIES) put_transposed(query_slab, line + LINES * i, column, next_queries[i]);
            put_transposed(row_slab, line + LINES * i, column, next_rows[i]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int j = 0; j < WIDE; j++) {
        int64_t row = left + own_row(j);
        if (row >= rows) continue;
        bool counts = is_allowed(allowed, row);
#pragma unroll
        for (int i = 0; i < TALL; i++) {
            float score = METRIC == COSINE ? cosine(sums[i][j], query_squares[i], row_squares[j]) : sums[i][j];
            if (top + down + i < count) out[(top + down + i) * rows + row] = counts ? score : -INFINITY;
        }
    }
}
#endif
