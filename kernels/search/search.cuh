// What the search kernels share. docs/internals/search.md gives the bound that they compute, and its proof.
#pragma once

// The values of METRIC.
#define DOT 0
#define L2 1
#define COSINE 2

#define TINY 0x1p-55f // the most that underflow can take from a length

DEVICE bool is_allowed(GLOBAL const uint8_t* allowed, int64_t row) {
    return !allowed || (allowed[row >> 3] >> (row & 7) & 1);
}

// For kernels that use half of a cache line in each step. Memory is slow at serving halves, so this asks for the whole.
DEVICE int4 load_with_line(GLOBAL const int4* from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
    int4 v;
    asm("ld.global.nc.L2::128B.v4.s32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
#else
    return *from;
#endif
}

// Covers the relative error of several float32 sums of `width` terms.
DEVICE float rounding_slack(int width) { return (width + 32) * 0x1p-22f; }
DEVICE float safe_length(float squares) { return sqrtf(squares) + TINY; }

#ifdef METRIC
DEVICE float add_term(float sum, float a, float b) { return METRIC == L2 ? fmaf(a - b, b - a, sum) : fmaf(a, b, sum); }

// One thread's share of the dot product of two rows, or of minus their squared distance, among `lanes` threads.
DEVICE float partial_score(GLOBAL const float* a, GLOBAL const float* b, int width, int lanes) {
    int lane = threadIdx.x % lanes, whole = width & -4;
    float4 sum = make_float4(0, 0, 0, 0);
#ifdef HAS_PTX
#pragma unroll 4
#endif
    for (int i = 4 * lane; i < whole; i += 4 * lanes) {
        float4 x = load4(a, i), y = load4(b, i);
        sum.x = add_term(sum.x, x.x, y.x), sum.y = add_term(sum.y, x.y, y.y);
        sum.z = add_term(sum.z, x.z, y.z), sum.w = add_term(sum.w, x.w, y.w);
    }
    for (int i = whole + lane; i < width; i += lanes) sum.x = add_term(sum.x, a[i], b[i]);
    return sum.x + sum.y + (sum.z + sum.w);
}
#endif

// A bucket's two highest bounds. Each carries in its low byte the row's depth in the bucket.

#define NO_ROW (-FLT_MAX)

// `dot` is the product of the codes; the other two hold the terms of encode_queries.cu and sketch_rows.cu.
DEVICE float upper_bound(int dot, float4 query, uint2 row) {
    float bias = __uint_as_float(row.x), step = __uint_as_float(row.y << 16), radius = __uint_as_float(row.y);
    return fmaf(dot * step, query.x, fmaf(bias, query.y, radius * query.z));
}

DEVICE void keep_two(float2* top, float bound, int depth, bool counts) {
    bound =
        __uint_as_float((__float_as_uint(bound) & (counts ? ~255u : 0)) | (counts ? depth : __float_as_uint(NO_ROW)));
    top->y = fmaxf(top->y, fminf(top->x, bound));
    top->x = fmaxf(top->x, bound);
}

// Makes up for the byte that was overwritten, and adds what all rows have in common.
DEVICE float final_bound(float bound, float4 query) {
    return bound == NO_ROW ? -INFINITY : fmaf(fabsf(bound), 0x1p-14f, bound) + query.w;
}

DEVICE void store_bucket(float2 top, float4 query, int64_t at, GLOBAL float* best, GLOBAL float* rest,
                         GLOBAL uint8_t* depths) {
    best[at] = final_bound(top.x, query), rest[at] = final_bound(top.y, query);
    depths[at] = __float_as_uint(top.x) & 255;
}
