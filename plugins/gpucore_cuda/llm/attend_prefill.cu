// Attention for prefill: `place` fills the cache and rounds the queries, then `attend_prefill` is flash attention.
// targets: sm_75+
// variants: SIZE=128 GROUP=4 INTERLEAVED=0 WARPS=12 STAGES=2 ASYNC=1 WGMMA=1
#include "heads.cuh"
#include "products.cuh"

constexpr int ROWS = 16 * WARPS, PAGE_BYTES = PAGE * SIZE * 2;

// A block a token, and a warp a head at a time.
KERNEL void place(const float* qkv, half* keys, half* values, int cache_pages, int kv_heads, const int* positions,
                  const int* tables, int table_width, const float* frequencies, float magnitude, float scale,
                  OPTIONAL const float* q_norm, float q_epsilon, OPTIONAL const float* k_norm, float k_epsilon,
                  const int* starts, int sequences, half* queries, float* out) {
    release_next_kernel();
    await_previous_kernel();
    int token = blockIdx.x, position = position_within(positions[token], table_width), heads = kv_heads * GROUP;
    int sequence = -1; // the one before the first that starts after this token
    for (int first = 0; first <= sequences; first += 32)
        if (uint later = __ballot_sync(ALL_LANES, starts[min(first + lane_index(), sequences)] > token)) {
            sequence = first + __ffs(later) - 2;
            break;
        }
    if (position < 0 || sequence < 0) {
        for (int i = threadIdx.x; i < heads * SIZE; i += blockDim.x) out[(int64_t)token * heads * SIZE + i] = 0;
        return;
    }
    int page = nearest_page(tables[(int64_t)sequence * table_width + position / PAGE], cache_pages);
    int all = heads + 2 * kv_heads;
    Head turns = Head::turns(frequencies, position, magnitude);
    constexpr int AT_ONCE = 3;
    for (int first = warp_index() * AT_ONCE; first < all; first += blockDim.x / 32 * AT_ONCE) {
        Head some[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) some[i] =
            Head::read(qkv + ((int64_t)token * all + min(first + i, all - 1)) * SIZE);
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int head = first + i;
            if (head >= all) break;
            bool query = head < heads, value = head >= heads + kv_heads;
            if (const float* norm = query ? q_norm : value ? nullptr : k_norm)
                some[i].normalise(Head::read(norm), query ? q_epsilon : k_epsilon);
            if (!value) some[i].turn(turns, query ? scale * LOG2_E : 1);
            int64_t slot = cache_offset(page, head - heads - value * kv_heads, kv_heads, position);
            some[i].write(query ? queries + ((int64_t)token * heads + head) * SIZE : (value ? values : keys) + slot);
        }
    }
}

DEVICE void await_pages() {
    await_rows<0>();
#if WGMMA && __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// The grid is [KV heads, tiles]. A tile is ROWS queries of one sequence: each token's GROUP heads, which read the same
// keys, and then the next token's. The latest tiles have the most to do, so they go first.
KERNEL void __launch_bounds__(WARPS * 32, 1)
    attend_prefill(const half* queries, const half* keys, const half* values, int cache_pages, const int* positions,
                   int tokens, const int* tables, int table_width, const int* starts, int sequences, int window,
                   float* out) {
    extern __shared__ __align__(1024) uint8_t pages[]; // [STAGES][keys, values]
    await_previous_kernel();
    release_next_kernel();
    int lane = lane_index(), kv_head = blockIdx.x, kv_heads = gridDim.x, tile = gridDim.y - 1 - blockIdx.y,
        sequence = 0, start = min(max(starts[0], 0), tokens), rows;
    for (int end;; tile -= ceil_div(rows, ROWS), start = end, sequence++) {
        if (sequence == sequences) return;
        end = min(max(starts[sequence + 1], start), tokens), rows = (end - start) * GROUP;
        if (tile * ROWS < rows) break;
    }
    auto position_of = [&](int row) {
        return position_within(positions[start + min(row, rows - 1) / GROUP], table_width);
    };
    int earliest = INT_MAX, latest = -1; // of the tile's tokens that are not padding
    UNROLL for (int token = 0; token < ROWS / GROUP + 2; token += 32) {
        int position = position_of(tile * ROWS + min((token + lane) * GROUP, ROWS - 1));
        earliest = min((uint)earliest, (uint)position), latest = max(latest, position);
    }
    earliest = warp_least(earliest), latest = warp_greatest(latest);
    if (latest < 0) return;
    if (!window) window = INT_MAX;
    int first_page = max(earliest - window + 1, 0) / PAGE, last_page = latest / PAGE;
    const int* table = tables + (int64_t)sequence * table_width;
    int upcoming = table[first_page];
    auto fetch = [&](int page) {
        int64_t offset = cache_offset(nearest_page(upcoming, cache_pages), kv_head, kv_heads, 0);
        uint8_t* to = pages + page % STAGES * 2 * PAGE_BYTES;
        copy_rows<PAGE, WARPS * 32>(to, keys + offset, latest + 1 - page * PAGE);
        copy_rows<PAGE, WARPS * 32>(to + PAGE_BYTES, values + offset, latest + 1 - page * PAGE);
        upcoming = table[min(page + 1, last_page)];
    };
    if (STAGES > 1) fetch(first_page);

    // A lane has parts of two queries, eight rows apart.
    int first_row = tile * ROWS + warp_index() * 16 + lane / 4;
    auto offset_of = [&](int row) {
        return (((int64_t)(start + row / GROUP) * kv_heads + kv_head) * GROUP + row % GROUP) * SIZE + lane % 4 * 2;
    };
    uint q[SIZE / 4];
    int position[2];
    UNROLL for (int h = 0; h < 2; h++) {
        int row = min(first_row + 8 * h, rows - 1);
        position[h] = position_of(row);
        UNROLL for (int j = 0; j < SIZE / 8; j++) q[2 * j + h] = *(const uint*)(queries + offset_of(row) + 8 * j);
    }

    float sums[SIZE / 2] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    for (int page = first_page; page <= last_page; page++) {
        if (STAGES == 1) __syncthreads(), fetch(page);
        await_pages();
        const uint8_t* here = pages + page % STAGES * 2 * PAGE_BYTES;
#if WGMMA // ptxas 13.0 may reuse the registers of an operand that no turn of a loop changes, so xor it with a zero
        UNROLL for (int i = 0; i < SIZE / 4; i++) q[i] ^= nearest_page(upcoming, cache_pages) >> 31;
#endif
        float scores[PAGE / 2] = {};
        multiply<PAGE, SIZE>(scores, q, here, [&] {
            if (STAGES > 1 && page < last_page) fetch(page + 1);
        });
        if (page * PAGE + PAGE - 1 > earliest || latest - page * PAGE >= window) {
            UNROLL for (int i = 0; i < PAGE / 2; i++) {
                uint age = position[i / 2 % 2] - (page * PAGE + i / 4 * 8 + lane % 4 * 2 + i % 2);
                if (age >= window) scores[i] = -INFINITY;
            }
        }
        uint weights[PAGE / 4];
        float decay[2];
        UNROLL for (int h = 0; h < 2; h++) {
            float best = top[h];
            UNROLL for (int n = 0; n < PAGE / 8; n++) best =
                fmaxf(best, fmaxf(scores[4 * n + 2 * h], scores[4 * n + 2 * h + 1]));
            best = warp_max<4>(best);
            // Weights up to 2^8 do no harm, and letting the reference lag spares most of the rescaling.
            best = best > top[h] + 8 ? best : top[h];
            decay[h] = exp2_fast(top[h] - best), top[h] = best, mass[h] *= decay[h];
            UNROLL for (int n = 0; n < PAGE / 8; n++) {
                float even = exp2_fast(scores[4 * n + 2 * h] - best), odd = exp2_fast(scores[4 * n + 2 * h + 1] - best);
                weights[2 * n + h] = pair_of(even, odd), mass[h] += even + odd;
            }
        }
        if (__any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1))
            UNROLL for (int i = 0; i < SIZE / 2; i++) sums[i] *= decay[i / 2 % 2];
        multiply<SIZE, PAGE, true>(sums, weights, here + PAGE_BYTES, [] {});
    }

    UNROLL for (int h = 0; h < 2; h++) {
        float share = 1 / warp_sum<4>(mass[h]);
        if (first_row + 8 * h >= rows || position[h] < 0) continue;
        float* row = out + offset_of(first_row + 8 * h);
        UNROLL for (int n = 0; n < SIZE / 8; n++) *
            (float2*)(row + 8 * n) = {sums[4 * n + 2 * h] * share, sums[4 * n + 2 * h + 1] * share};
    }
}
