// Flash attention for prefill, once place.cu has filled the cache and rounded the queries.
//
// The grid is [KV heads, tiles, splits]. A tile is ROWS queries of one sequence: each token's GROUP heads, which read
// the same keys, and then the next token's. The latest tiles have the most to do, so they go first.
// With SPLIT, for a few tokens at depth, blocks take the steps of keys in turn, and `out` gets their records. Which
// block takes a step depends only on its number, so a token's result does not depend on the others in its tile.
// clang-format off
// targets: sm_75+
// variants: SIZE=128 GROUP=4 TURNED=64 INTERLEAVED=0 KV_PARTS=2 GATED=1 SINKS=1 V_NORM=1 TEMPERATURE=1 WARPS=8 KEYS=128 STAGES=3 ASYNC=1 WGMMA=1 TURNS=1 PRODUCER=1 SPLIT=0 CACHED=half,int8_t
// clang-format on
#include "extras.cuh"
#include "flash.cuh"
#include "partials.cuh"
#if TURNS && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "flash_turns.cuh"
#define attend attend_by_turns
#else
#define attend attend_in_step
#endif

constexpr int ROWS = 16 * WARPS / HALVES;
constexpr int PREFETCHED = 4; // steps of a split that go to the L2 cache while the kernel ahead still runs

struct Tile {
    int sequence, start, rows; // the sequence's first token, and all its queries
    int number;                // within the sequence
};

// Each lane ends with `join` over its own value and those of the lanes before it.
template <class Join> DEVICE int warp_scan(int value, Join join) {
    UNROLL for (int back = 1; back < 32; back *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, value, back);
        if (lane_index() >= back) value = join(value, earlier);
    }
    return value;
}

// A warp finds a tile by its number among all sequences' tiles, a lane a sequence. It has no rows if there is none.
DEVICE Tile find_tile(int number, const int* starts, int sequences, int tokens) {
    for (int first = 0, floor = 0; first < sequences; first += 32) {
        int sequence = min(first + lane_index(), sequences), given = __ldcg(starts + sequence);
        int following = __ldcg(starts + min(sequence + 1, sequences));
        int start = warp_scan(min(max(given, floor), tokens), [](int a, int b) { return max(a, b); });
        int rows = (min(max(following, start), tokens) - start) * GROUP, tiles = ceil_div(rows, ROWS);
        int through = warp_scan(tiles, [](int a, int b) { return a + b; });
        if (uint reached = __ballot_sync(ALL_LANES, number < through)) {
            int owner = __ffs(reached) - 1;
            auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
            return {first + owner, owners(start), owners(rows), owners(number - through + tiles)};
        }
        number -= __shfl_sync(ALL_LANES, through, 31), floor = __shfl_sync(ALL_LANES, start, 31);
    }
    return {};
}

// A block with no work makes room at once, but one must wait even if all tokens are padding.
DEVICE void leave() {
    if (!(blockIdx.x | blockIdx.y | blockIdx.z)) release_next_kernel(), await_previous_kernel();
}

KERNEL void __launch_bounds__(BLOCK, 1)
    attend_prefill(const half* queries, const CACHED* keys, const CACHED* values, OPTIONAL const float* scales,
                   int cache_pages, EARLY const int* positions, int tokens, EARLY const int* tables, int table_width,
                   EARLY const int* starts, int sequences, int window, const float* qkv, OPTIONAL const float* sinks,
                   float* out) {
    extern __shared__ __align__(1024) uint8_t memory[];
    int lane = lane_index(), kv_head = blockIdx.x, kv_heads = gridDim.x;
    const Tile found = find_tile(gridDim.y - 1 - blockIdx.y, starts, sequences, tokens);
    if (!found.rows) return leave();
    int sequence = found.sequence, start = found.start, rows = found.rows, tile = found.number;
    auto position_of = [&](int row) {
        return position_within(__ldcg(positions + start + min(row, rows - 1) / GROUP), table_width);
    };
    int earliest = INT_MAX, latest = -1; // of the tile's tokens that are not padding
    UNROLL for (int token = 0; token < ROWS / GROUP + 2; token += 32) {
        int position = position_of(tile * ROWS + min((token + lane) * GROUP, ROWS - 1));
        earliest = min((uint)earliest, (uint)position), latest = max(latest, position);
    }
    earliest = warp_least(earliest), latest = warp_greatest(latest);
    if (latest < 0) return leave();

    if (!window) window = INT_MAX;
    int splits = SPLIT ? gridDim.z : 1;
    auto oldest_step = [&](int position) { return max(position - window + 1, 0) / KEYS; };
    auto steps_to_mine = [&](int from) { return SPLIT ? (blockIdx.z + splits - from % splits) % splits : 0; };
    int first = oldest_step(earliest) + steps_to_mine(oldest_step(earliest));
    const int* table = tables + (int64_t)sequence * table_width;
    Steps steps{keys,     values, scales, table, cache_pages,   kv_head, kv_heads,
                earliest, latest, window, first, latest / KEYS, splits};
    if (steps.first > steps.last) return leave();
    Entries entries = steps.entries(first);
    for (int step = first; SPLIT && step <= min(steps.last, first + (PREFETCHED - 1) * splits); step += splits) {
        int64_t offset = steps.slot(steps.entries(step).pages[0], step) * SIZE;
        constexpr int LINE = 128 / sizeof(CACHED);
        for (int at = LINE * threadIdx.x; at < RUN * SIZE; at += LINE * THREADS)
            prefetch_l2(keys + offset + at, 128), prefetch_l2(values + offset + at, 128);
    }

    Queries mine;
    int first_row = tile * ROWS + warp_index() % (ROWS / 16) * 16 + lane / 4;
    int element = (HALVES > 1 ? warp_index() / (ROWS / 16) * WIDTH : 0) + lane % 4 * 2;
    UNROLL for (int h = 0; h < 2; h++) mine.position[h] = position_of(first_row + 8 * h);
    auto head_of = [&](int row) { return kv_head * GROUP + row % GROUP; };
    auto query_of = [&](int row) { return (int64_t)(start + row / GROUP) * kv_heads * GROUP + head_of(row); };
    await_previous_kernel();
    release_next_kernel();

    attend(mine, steps, entries, memory, [&] {
        UNROLL for (int h = 0; h < 2; h++) {
            const half* query = queries + query_of(min(first_row + 8 * h, rows - 1)) * SIZE + element;
            UNROLL for (int j = 0; j < WIDTH / 8; j++) mine.pairs[2 * j + h] =
                8 * j < SIZE ? *(const uint*)(query + 8 * j) : 0;
        }
    });

    constexpr int PIECES = (SIZE < WIDTH ? SIZE : WIDTH) / 8;
    UNROLL for (int h = 0; h < 2; h++) {
        int row = first_row + 8 * h;
        float top = mine.softmax.top[h], mass = mine.softmax.total(h);
        const float* sums = mine.sums + 2 * h;
        if (row >= rows || mine.position[h] < 0) continue;
        if (SPLIT) {
            float* record =
                out + (query_of(row) * splits + steps_to_mine(oldest_step(mine.position[h]))) * record_floats(SIZE);
            UNROLL for (int n = 0; n < PIECES; n++) *
                (float2*)(record + element + 8 * n) = {sums[4 * n], sums[4 * n + 1]};
            if (!element) *(float2*)(record + SIZE) = {top, mass};
            continue;
        }
        float share = 1 / with_sink(mass, top, SINKS ? sinks[head_of(row)] : 0);
        const float* gates = Row(qkv, start + row / GROUP, kv_heads).gates(head_of(row)) + element;
        float2 gate[PIECES] = {};
        UNROLL for (int n = 0; n < (GATED ? PIECES : 0); n++) gate[n] = *(const float2*)(gates + 8 * n);
        float* result = out + query_of(row) * SIZE + element;
        UNROLL for (int n = 0; n < PIECES; n++) * (float2*)(result + 8 * n) = {
            gated(sums[4 * n] * share, gate[n].x), gated(sums[4 * n + 1] * share, gate[n].y)};
    }
}
