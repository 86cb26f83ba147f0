// kernels/search/scan_sketch.cu on tensor cores. A block has 16 TILES queries in shared memory. Each warp walks down 4
// buckets, 2 PAIRS depths at a time, and multiplies their codes straight from global memory, 64 bytes of each row in a
// step. A dot product takes its bytes in any order, so a lane's 16 neighbouring bytes serve as its share of two
// products.
// variants: TILES=1,2,4 PAIRS=4,8
// targets: sm_75+
#include "search/search.cuh"

// sums [16 queries, 8 rows] += queries [16, 32] times rows [8, 32].
DEVICE void multiply(int (&sums)[4], int4 queries, int rows_low, int rows_high) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(queries.x), "r"(queries.y), "r"(queries.z), "r"(queries.w), "r"(rows_low), "r"(rows_high));
#else
    int quarters[4] = {queries.x, queries.y, queries.z, queries.w};
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
            : "r"(quarters[i]), "r"(i < 2 ? rows_low : rows_high));
#endif
}

KERNEL void MAX_THREADS(256)
    scan_sketch(const int4* RESTRICT codes, const uint2* RESTRICT terms, OPTIONAL const uint8_t* RESTRICT allowed,
                int rows, int chunks, const int4* RESTRICT query_codes, const float4* RESTRICT query_terms, int queries,
                int buckets, float* best, float* rest, uint8_t* depths) {
    extern __shared__ int4 fragments[]; // [steps, TILES, 2, 32 lanes]
    SHARED float4 factors[16 * TILES];
    int tiles = (queries + 16 * TILES - 1) / (16 * TILES), first = blockIdx.x % tiles * 16 * TILES;
    int steps = (chunks + 3) / 4, lane = threadIdx.x % 32, line = lane / 4, part = lane % 4;

    for (int i = threadIdx.x / 32; i < steps * TILES; i += blockDim.x / 32) {
        int chunk = i / TILES * 4 + part, query = first + i % TILES * 16 + line;
        int4 upper = {}, lower = {};
        if (chunk < chunks && query < queries) upper = query_codes[query * chunks + chunk];
        if (chunk < chunks && query + 8 < queries) lower = query_codes[(query + 8) * chunks + chunk];
        fragments[i * 64 + lane] = make_int4(upper.x, lower.x, upper.y, lower.y);
        fragments[i * 64 + 32 + lane] = make_int4(upper.z, lower.z, upper.w, lower.w);
    }
    for (int i = threadIdx.x; i < 16 * TILES; i += blockDim.x) factors[i] = query_terms[min(first + i, queries - 1)];
    __syncthreads();
    int corner = (blockIdx.x / tiles * blockDim.x + threadIdx.x) / 32 * 4; // the warp's first bucket
    if (corner >= buckets) return;

    // A lane loads rows of bucket `line / 2`, and gets the sums of bucket `part`. Bytes beyond a row meet zeros.
    auto fetch = [&](int4(&into)[PAIRS], int depth, int step) {
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            int row = min((depth + 2 * pair + line % 2) * buckets + corner + line / 2, rows - 1);
            into[pair] = load_with_line(codes + (int64_t)row * chunks + min(4 * step + part, chunks - 1));
        }
    };
    float2 top[2 * TILES];
    for (int q = 0; q < 2 * TILES; q++) top[q] = make_float2(NO_ROW, NO_ROW);
    int4 next[PAIRS];
    fetch(next, 0, 0);

    for (int depth = 0; depth * buckets + corner < rows; depth += 2 * PAIRS) {
        uint2 own_terms[2] = {}; // of pair `line`; zero if the row does not count
        for (int i = 0; i < 2; i++) {
            int row = (depth + 2 * line + i) * buckets + corner + part;
            if (line < PAIRS && row < rows && is_allowed(allowed, row)) own_terms[i] = terms[row];
        }
        int sums[TILES][PAIRS][4] = {};
#pragma unroll 2
        for (int step = 0; step < steps; step++) {
            int4 x[PAIRS];
            for (int pair = 0; pair < PAIRS; pair++) x[pair] = next[pair];
            fetch(next, step + 1 < steps ? depth : depth + 2 * PAIRS, step + 1 < steps ? step + 1 : 0);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                int4 low = fragments[(step * TILES + tile) * 64 + lane];
                int4 high = fragments[(step * TILES + tile) * 64 + 32 + lane];
                for (int pair = 0; pair < PAIRS; pair++) multiply(sums[tile][pair], low, x[pair].x, x[pair].y);
                for (int pair = 0; pair < PAIRS; pair++) multiply(sums[tile][pair], high, x[pair].z, x[pair].w);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) {
            int owner = i / 2 * 4 + part;
            uint2 term = {__shfl_sync(~0u, own_terms[i % 2].x, owner), __shfl_sync(~0u, own_terms[i % 2].y, owner)};
#pragma unroll
            for (int q = 0; q < 2 * TILES; q++) {
                float bound = upper_bound(sums[q / 2][i / 2][q % 2 * 2 + i % 2], factors[8 * q + line], term);
                keep_two(&top[q], bound, depth + i, term.y);
            }
        }
    }
#pragma unroll
    for (int q = 0; q < 2 * TILES; q++)
        if (int query = first + 8 * q + line; query < queries)
            store_bucket(top[q], factors[8 * q + line], (int64_t)query * buckets + corner + part, best, rest, depths);
}
