// Bounds the scores of a sketch's rows, and keeps each bucket's two highest. Row r lies in bucket r % buckets.
// LANES threads walk down one bucket for QUERIES queries, ROWS rows at a time. `chunks` is a row's length in int4.
// Blocks that share rows are neighbours, so that all but one find them in the cache.
// variants: QUERIES=1,4,8 LANES=8
#include "search.cuh"

#define ROWS 4

DEVICE int dot16(int4 a, int4 b, int sum) {
#ifdef HAS_OPENCL_C // no instruction does it, but vectors come close. Codes stop at 127, so two products fit a short.
    int4 fours;
    asm("{ short16 products = convert_short16(as_char16(%1)) * convert_short16(as_char16(%2));"
        "int8 pairs = convert_int8(products.lo + products.hi); %0 = pairs.lo + pairs.hi; }"
        : "=C"(fours)
        : "C"(a), "C"(b));
    return sum + fours.x + fours.y + fours.z + fours.w;
#else
    return dot4(a.x, b.x, dot4(a.y, b.y, dot4(a.z, b.z, dot4(a.w, b.w, sum))));
#endif
}

KERNEL void scan_sketch(GLOBAL const int4* RESTRICT codes, GLOBAL const uint2* RESTRICT terms,
                        OPTIONAL GLOBAL const uint8_t* RESTRICT allowed, int rows, int chunks,
                        GLOBAL const int4* RESTRICT query_codes, GLOBAL const float4* RESTRICT query_terms, int queries,
                        int buckets, GLOBAL float* best, GLOBAL float* rest, GLOBAL uint8_t* depths) {
    SHARED int scratch[256];
    int tiles = (queries + QUERIES - 1) / QUERIES, first = blockIdx.x % tiles * QUERIES, lane = threadIdx.x % LANES;
    int bucket = blockIdx.x / tiles * (blockDim.x / LANES) + threadIdx.x / LANES;

    float2 top[QUERIES];
    for (int q = 0; q < QUERIES; q++) top[q] = make_float2(NO_ROW, NO_ROW);
    for (int depth = 0; depth * buckets < rows; depth += ROWS) {
        int row[ROWS], dots[ROWS][QUERIES] = {{0}};
        uint2 term[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) term[r] = terms[row[r] = min((depth + r) * buckets + bucket, rows - 1)];
        for (int chunk = lane; chunk < chunks; chunk += LANES) {
            int4 x[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) x[r] = codes[(int64_t)row[r] * chunks + chunk];
#pragma unroll
            for (int q = 0; q < QUERIES; q++) {
                int4 v = query_codes[min(first + q, queries - 1) * chunks + chunk];
#pragma unroll
                for (int r = 0; r < ROWS; r++) dots[r][q] = dot16(x[r], v, dots[r][q]);
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            bool counts = (depth + r) * buckets + bucket < rows && is_allowed(allowed, row[r]);
#pragma unroll
            for (int q = 0; q < QUERIES; q++) {
                int dot = group_sum(dots[r][q], LANES, scratch);
                keep_two(&top[q], upper_bound(dot, query_terms[min(first + q, queries - 1)], term[r]), depth + r,
                         counts);
            }
        }
    }
#pragma unroll
    for (int q = 0; q < QUERIES; q++)
        if (lane == 0 && first + q < queries && bucket < buckets)
            store_bucket(top[q], query_terms[first + q], (int64_t)(first + q) * buckets + bucket, best, rest, depths);
}
