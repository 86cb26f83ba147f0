// Flash attention within texts packed end to end, on the heads that turn.cu has left. out is [tokens, heads, SIZE].
// A block takes ROWS neighbouring queries of one head, whichever texts they are in, through all the keys that any of
// them sees: those of its text that are less than `before` behind it, and less than `after` ahead.
// variants: T=half SIZE=64 TURNED=0 INTERLEAVED=0 WARPS=4 BLOCKS=3 KEYS=128 STAGES=2 ASYNC=1 WGMMA=1 TURNS=0
// targets: sm_75+
#include "../llm/flash.cuh"
#if TURNS && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "../llm/flash_turns.cuh"
#define attend attend_by_turns
#else
#define attend attend_in_step
#endif

constexpr int ROWS = 16 * WARPS;

// As `Steps`, for keys that lie in one run. Keys are counted from the first that the block reads.
struct PackedSteps {
    const half *keys, *values;
    int count;
    int2 common; // the keys that all of the warp's queries see
    int seen[2]; // by each of the lane's queries, from its `position` on
    int last, some_positive;
    static constexpr int first = 0, stride = 1;

    METHOD Entries entries(int step) const { return {step}; }
    METHOD int zero(Entries entries) const { return min(entries.pages[0], some_positive) >> 31; }
    METHOD void copy(uint8_t* to, Part part, Entries, int step) const {
        const half* from = part == KEY ? keys : values;
        UNROLL for (int i = 0; i < RUNS; i++) {
            int key = step * KEYS + i * RUN;
            copy_rows<RUN, THREADS, ROOM, KEYS>(to + i * RUN * 128, from + (int64_t)key * SIZE, count - key);
        }
    }
    METHOD void mask(float (&scores)[KEYS / 2], int step, const int (&position)[2]) const {
        if (step * KEYS >= common.x && step * KEYS + KEYS <= common.y) return;
        UNROLL for (int i = 0; i < KEYS / 2; i++) {
            uint within = step * KEYS + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 - position[i / 2 % 2];
            if (within >= seen[i / 2 % 2]) scores[i] = -INFINITY;
        }
    }
};

KERNEL void __launch_bounds__(THREADS, BLOCKS)
    flash(const half* turned, const int2* spans, int tokens, int heads, int kv_heads, int before, int after, T* out) {
    extern __shared__ __align__(1024) uint8_t memory[];
    await_previous_kernel();
    release_next_kernel();
    // With a causal mask the latest tiles have the most to do, so they go first.
    int lane = lane_index(), head = blockIdx.x % heads, top = (gridDim.x - 1 - blockIdx.x) / heads * ROWS;
    auto seen_by = [&](int row) {
        int token = min(top + row, tokens - 1);
        int2 span = spans[token];
        return int2{max(min(max(span.x, 0), token), token - before + 1),
                    token + min(min(max(span.y, token + 1), tokens) - token, after)};
    };
    int first = INT_MAX, end = 0;
    UNROLL for (int row = 0; row < ROWS; row += 32) {
        int2 seen = seen_by(row + lane);
        first = min(first, seen.x), end = max(end, seen.y);
    }
    first = warp_least(first), end = warp_greatest(end);

    int first_row = warp_index() * 16 + lane / 4, element = lane % 4 * 2;
    int2 upper = seen_by(first_row), lower = seen_by(first_row + 8);
    const half* keys = turned + ((int64_t)(heads + head / (heads / kv_heads)) * tokens + first) * SIZE;
    PackedSteps steps{keys,
                      keys + (int64_t)kv_heads * tokens * SIZE,
                      end - first,
                      {warp_greatest(max(upper.x, lower.x)) - first, warp_least(min(upper.y, lower.y)) - first},
                      {upper.y - upper.x, lower.y - lower.x},
                      (end - first - 1) / KEYS,
                      kv_heads};
    Queries mine;
    mine.position[0] = upper.x - first, mine.position[1] = lower.x - first;
    attend(mine, steps, steps.entries(0), memory, [&] {
        UNROLL for (int h = 0; h < 2; h++) {
            const half* query = turned + ((int64_t)head * tokens + min(top + first_row + 8 * h, tokens - 1)) * SIZE;
            UNROLL for (int j = 0; j < WIDTH / 8; j++) mine.pairs[2 * j + h] =
                8 * j < SIZE ? *(const uint*)(query + 8 * j + element) : 0;
        }
    });

    UNROLL for (int h = 0; h < 2; h++) {
        int64_t token = top + first_row + 8 * h;
        float share = 1 / mine.softmax.total(h);
        if (token >= tokens) continue;
        UNROLL for (int n = 0; n < SIZE / 8; n++) {
            T* to = out + (token * heads + head) * SIZE + 8 * n + element;
            float even = mine.sums[4 * n + 2 * h] * share, odd = mine.sums[4 * n + 2 * h + 1] * share;
            if (sizeof(T) == 2)
                *(uint*)to = pair_of(even, odd);
            else
                *(float2*)to = {even, odd};
        }
    }
}
