// From a scan's bounds [queries, buckets] to the float32 scores of every row that may be among a query's best k.
// blockIdx.y is the query. GROUP threads score a row, in the same order of sums as similarity.cu's `by_pair`.
// variants: METRIC=DOT,L2 GROUP=4,32,256
#include "search.cuh"

DEVICE float score_row(GLOBAL const float* queries, GLOBAL const float* vectors, int width, int64_t row,
                       LOCAL float* scratch) {
    GLOBAL const float* query = queries + (int64_t)blockIdx.y * width;
    return group_sum(row < 0 ? 0 : partial_score(query, vectors + row * width, width, GROUP), GROUP, scratch);
}

// seeds [queries, k] holds the bounds of the best buckets, which are listed in `chosen`. Each becomes its row's score.
KERNEL void score_seeds(GLOBAL const float* queries, GLOBAL const float* vectors, int width,
                        OPTIONAL GLOBAL const uint8_t* allowed, int rows, GLOBAL const uint8_t* depths, int buckets,
                        GLOBAL const int64_t* chosen, int k, GLOBAL const float* bounds, GLOBAL float* seeds,
                        GLOBAL int* counts) {
    SHARED float scratch[256];
    int seed = thread_index() / GROUP;
    int64_t at = (int64_t)blockIdx.y * k + seed, row = -1;
    if (seed < k && bounds[at] > NO_ROW)
        row = depths[(int64_t)blockIdx.y * buckets + chosen[at]] * (int64_t)buckets + chosen[at];
    if (row >= rows) row = -1;
    bool holds = row >= 0 && is_allowed(allowed, row);
    float score = score_row(queries, vectors, width, row, scratch);
    if (seed < k && threadIdx.x % GROUP == 0) seeds[at] = holds && score == score ? score : -INFINITY;
    if (thread_index() == 0) counts[blockIdx.y] = 0;
}

// None of a bucket's rows, its top one, or all.
DEVICE int doubtful_rows(float best, float rest, GLOBAL const uint8_t* depth, float lowest, int bucket, int buckets,
                         int rows) {
    if (rest >= lowest) return bucket < rows ? (rows - 1 - bucket) / buckets + 1 : 0;
    return best >= lowest && *depth * (int64_t)buckets + bucket < rows;
}

// Lists the rows whose bounds reach the lowest seed, in listed [queries, limit]. A count may pass the limit.
KERNEL void list_rows(GLOBAL const float* best, GLOBAL const float* rest, GLOBAL const uint8_t* depths, int buckets,
                      int rows, GLOBAL const float* seeds, int k, int limit, GLOBAL int64_t* listed,
                      GLOBAL int* counts) {
    SHARED float scratch[256];
    SHARED int claimed[2]; // how many slots, and the first
    if (threadIdx.x == 0) claimed[0] = 0;
    __syncthreads();
    int64_t query = blockIdx.y;
    float lowest = INFINITY;
    for (int i = threadIdx.x; i < k; i += blockDim.x) lowest = fminf(lowest, seeds[query * k + i]);
    lowest = fmaxf(block_min(lowest, scratch), NO_ROW);

    // Count first, so that a block claims its slots at once: atomics on one word in global memory take turns.
    best += query * buckets, rest += query * buckets, depths += query * buckets;
    int mine = 0;
    for (int bucket = thread_index(); bucket < buckets; bucket += thread_count())
        mine += doubtful_rows(best[bucket], rest[bucket], depths + bucket, lowest, bucket, buckets, rows);
    int slot = atomicAdd(claimed, mine);
    __syncthreads();
    if (threadIdx.x == 0) claimed[1] = atomicAdd(counts + query, claimed[0]);
    __syncthreads();
    if (!mine || claimed[0] + claimed[1] > limit) return;

    listed += query * limit + claimed[1] + slot;
    for (int bucket = thread_index(); bucket < buckets; bucket += thread_count()) {
        int many = doubtful_rows(best[bucket], rest[bucket], depths + bucket, lowest, bucket, buckets, rows);
        for (int i = 0; i < many; i++) *listed++ = (rest[bucket] >= lowest ? i : depths[bucket]) * buckets + bucket;
    }
}

// Scores the listed rows, unless there were too many. A row that is not allowed is struck from the list.
KERNEL void score_listed(GLOBAL const float* queries, GLOBAL const float* vectors, int width,
                         OPTIONAL GLOBAL const uint8_t* allowed, GLOBAL int64_t* listed, GLOBAL const int* counts,
                         int limit, GLOBAL float* scores, GLOBAL uint8_t* unsettled) {
    SHARED float scratch[256];
    int count = counts[blockIdx.y], groups = blockDim.x / GROUP;
    if (thread_index() == 0) unsettled[blockIdx.y] = count > limit;
    if (count > limit) count = 0;
    for (int first = blockIdx.x * groups; first < count; first += gridDim.x * groups) {
        int slot = first + threadIdx.x / GROUP;
        int64_t at = (int64_t)blockIdx.y * limit + slot;
        int64_t row = slot < count && is_allowed(allowed, listed[at]) ? listed[at] : -1;
        float score = score_row(queries, vectors, width, row, scratch);
        if (slot < count && threadIdx.x % GROUP == 0) scores[at] = score, listed[at] = row;
    }
}
