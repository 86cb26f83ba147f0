// `sample` or `sample_steered`, with a cluster of CLUSTER blocks for each sequence, which passes over its logits a few
// times.
//
// The draw is the best score after Gumbel noise among the tokens kept. Top-k finds its floor by radix selection. Top-p
// needs no floor: draw, weigh the tokens above the one drawn, and if they are too many, draw again among them.
// It never releases the next kernel early, because attention reads positions without waiting.
// targets: sm_75+
// variants: CLUSTER=8 STEERED=0,1
#include "transformer/sampling.cuh"
#include "transformer/steering.cuh"
#include "warp.cuh"

constexpr int THREADS = 1024, DIGIT = 11, BINS = 1 << DIGIT;

#if CLUSTER > 1 && __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
template <class T> DEVICE T* in_block(T* shared, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
    return shared;
}
#else
#undef CLUSTER
#define CLUSTER 1
#define CLUSTER_OF(blocks)
DEVICE void sync_cluster() { __syncthreads(); }
template <class T> DEVICE T* in_block(T* shared, int) { return shared; }
#endif

// What a pass finds: the best token, the lowest id among equals, with a value of its own; and two sums.
struct Tally {
    float best = -INFINITY;
    int id = INT_MAX;
    float value = 0, mass = 0, other = 0;

    METHOD void offer(float score, int token, float with) {
        if (score > best || (score == best && token < id)) best = score, id = token, value = with;
    }
    template <int WIDTH> METHOD void across_lanes() {
        UNROLL for (int mask = WIDTH / 2; mask; mask /= 2)
            offer(shuffle_xor(best, mask), shuffle_xor(id, mask), shuffle_xor(value, mask));
        mass = warp_sum<WIDTH>(mass), other = warp_sum<WIDTH>(other);
    }
};

struct Board {
    float tallies[32 + 2 * CLUSTER][5]; // of each warp; then of each block, twice, so that passes can alternate
    uint counts[BINS], totals[3][BINS], warp_counts[32], digit, rank;
};

struct Row {
    const float* logits;
    const uint* seen;
    int vocabulary;
    float penalty;
    Board& board;
    Steering steering;
    int passes = 0;
    Tally own;                // this thread's best token after the penalty, which `survey` finds
    float second = -INFINITY; // and its next best logit

    // Calls `visit(token, logit, logit after steering and the penalty)` for this thread's tokens, in order.
    template <class Visit> METHOD void each(Visit visit) const {
        constexpr int AT_ONCE = 8, STRIDE = CLUSTER * THREADS;
#pragma unroll 1
        for (int first = blockIdx.x % CLUSTER * THREADS + threadIdx.x; first < vocabulary; first += AT_ONCE * STRIDE) {
            float raw[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) raw[i] =
                first + i * STRIDE < vocabulary ? logits[first + i * STRIDE] : -FLT_MAX;
            float steered[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) steered[i] =
                !STEERED || steering.allows(min(first + i * STRIDE, vocabulary - 1)) ? raw[i] : steering.banned;
            if (STEERED && steering.start < steering.end) {
                UNROLL for (int i = 0; i < AT_ONCE; i++) steered[i] += steering.bias(first + i * STRIDE);
            }
            if (penalty == 1) {
                UNROLL for (int i = 0; i < AT_ONCE; i++) if (first + i * STRIDE < vocabulary)
                    visit(first + i * STRIDE, raw[i], steered[i]);
                continue;
            }
            uint hits = 0;
            UNROLL for (int i = 0; i < AT_ONCE; i++) hits |=
                (seen[min(first + i * STRIDE, vocabulary - 1) / 32] >> lane_index() & 1) << i;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                float factor = !(hits >> i & 1) ? 1 : steered[i] > 0 ? __fdividef(1, penalty) : penalty;
                if (first + i * STRIDE < vocabulary) visit(first + i * STRIDE, raw[i], steered[i] * factor);
            }
        }
    }

    // Calls `visit(token, logit after the penalty)` for at least those that reach `floor`. Few threads have two.
    template <class Visit> METHOD void each_from(float floor, Visit visit) const {
        if (second >= floor)
            each([&](int token, float, float logit) { visit(token, logit); });
        else if (own.best >= floor)
            visit(own.id, own.best);
    }

    // The first pass. Gives this thread's largest logit before the penalty, and the sum of its softmax terms against
    // that.
    METHOD float2 survey() {
        float peak = -FLT_MAX, terms = 0;
        each([&](int token, float raw, float logit) {
            float lesser = exp2_fast(-fabsf(raw - peak) * LOG2_E);
            terms = raw > peak ? terms * lesser + 1 : terms + lesser, peak = fmaxf(peak, raw);
            own.other += raw - raw; // NaN unless it is finite
            second = fmaxf(second, fminf(logit, own.best));
            if (logit > own.best) own.best = logit, own.id = token;
        });
        return {peak, terms};
    }

    // Every thread of the cluster gets the same total.
    METHOD Tally total(Tally mine) {
        Tally *of_warps = (Tally*)board.tallies, *of_blocks = of_warps + 32 + passes++ % 2 * CLUSTER;
        mine.across_lanes<32>();
        if (!lane_index()) of_warps[threadIdx.x / 32] = mine;
        __syncthreads();
        if (threadIdx.x < 32) {
            mine = of_warps[threadIdx.x], mine.across_lanes<32>();
            if (threadIdx.x < CLUSTER) *in_block(of_blocks + blockIdx.x % CLUSTER, threadIdx.x) = mine;
        }
        sync_cluster();
        mine = of_blocks[threadIdx.x % CLUSTER], mine.across_lanes<CLUSTER>();
        return mine;
    }

    // The k-th largest logit after the penalty, a digit at a time from a key that falls as the logit rises.
    METHOD float kth_largest(uint k) {
        for (auto& bins : board.totals) bins[threadIdx.x] = bins[threadIdx.x + THREADS] = 0;
        // Each warp has a logit that reaches this bound, so if they are enough, smaller ones need no counting.
        float bound = -total({-warp_max(own.best)}).best;
        if (k > CLUSTER * THREADS / 32) bound = -INFINITY;
        auto flip = [](uint bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; };
        uint prefix = 0, known = 0;
#pragma unroll 1
        for (int digit = 0; digit < 3; digit++) {
            int shift = max(32 - DIGIT * (digit + 1), 0);
            board.counts[threadIdx.x] = board.counts[threadIdx.x + THREADS] = 0;
            __syncthreads();
            each_from(fmaxf(bound, __uint_as_float(flip(prefix | ~known))), [&](int, float logit) {
                uint key = flip(__float_as_uint(logit + 0.f));
                if (logit >= bound && (key & known) == prefix) atomicAdd(board.counts + (key >> shift) % BINS, 1);
            });
            __syncthreads();
            for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
                for (int block = 0, count = board.counts[bin]; count && block < CLUSTER; block++)
                    atomicAdd(in_block(board.totals[digit] + bin, block), count);
            sync_cluster();
            uint even = board.totals[digit][2 * threadIdx.x], odd = board.totals[digit][2 * threadIdx.x + 1];
            uint through = running_sum(even + odd);
            if (lane_index() == 31) board.warp_counts[threadIdx.x / 32] = through;
            __syncthreads();
            uint own = board.warp_counts[lane_index()];
            through += __shfl_sync(ALL_LANES, running_sum(own) - own, threadIdx.x / 32);
            if (uint before = through - even - odd; before < k && k <= through) {
                bool second = k > before + even;
                board.digit = 2 * threadIdx.x + second, board.rank = k - before - second * even;
            }
            __syncthreads();
            prefix |= board.digit << shift, known |= (BINS - 1u) << shift, k = board.rank;
        }
        return __uint_as_float(flip(prefix));
    }

    static METHOD uint running_sum(uint count) {
        UNROLL for (int step = 1; step < 32; step *= 2) {
            uint earlier = __shfl_up_sync(ALL_LANES, count, step);
            if (lane_index() >= step) count += earlier;
        }
        return count;
    }
};

DEVICE float log2_fast(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// In base 2, as the scores are, and up to a constant.
DEVICE float gumbel(uint key, int token) {
    float rest = (2 - 0x1p-23f) - __uint_as_float(0x3f800000 | mixed(key + token * 0x9e3779b9) >> 9) + 0x1p-24f;
    // The draws that win are close to 1, where the fast logarithm is too coarse.
    float series = rest * (LOG2_E + rest * (LOG2_E / 2 + rest * (LOG2_E / 3)));
    return -log2_fast(rest < 0.02f ? series : -log2_fast(1 - rest));
}

KERNEL void CLUSTER_OF(CLUSTER) MAX_THREADS(THREADS)
    sample(const float* logits, int vocabulary, STEERING_PARAMETERS, const float* options, const uint* seeds,
           uint* seen, int* positions, int* tokens, int* ids, float* logprobs, int columns) {
    SHARED Board board;
    sync_cluster(); // a block must have begun before another writes to it
    await_previous_kernel();
    int sequence = blockIdx.x / CLUSTER, position = positions[sequence];
    bool writer = blockIdx.x % CLUSTER == 0 && !threadIdx.x;
    options += 5 * sequence, ids += sequence * columns, logprobs += sequence * columns;
    seen += sequence * ceil_div(vocabulary, 32);
    float temperature = options[0], top_k = options[1], top_p = options[2], min_p = options[3];
    uint key = mixed(mixed(seeds[sequence]) + position);
    Row row{logits + (int64_t)sequence * vocabulary, seen, vocabulary, options[4], board};
    if (STEERED) row.steering = STEERING_OF(sequence, vocabulary);

    float2 softmax = row.survey();
    Tally top = row.total(row.own);
    bool broken =
        top.other != 0 || !is_finite(top.best) || !options_hold(temperature, top_k, top_p, min_p, row.penalty);
    if (position < 0 || broken) {
        for (int i = 0; i < columns && writer; i++) ids[i] = position < 0 ? 0 : -1, logprobs[i] = 0;
        return;
    }

    float largest = row.penalty == 1 && !STEERED ? top.best : row.total({softmax.x}).best;
    float terms = softmax.y * exp2_fast((softmax.x - largest) * LOG2_E);
    float coldness = fminf(LOG2_E / temperature, FLT_MAX), least = min_p > 0 ? log2f(min_p) : -INFINITY;
    float floor = temperature > 0 && top_k >= 1 && top_k < vocabulary ? row.kth_largest(top_k) : -INFINITY;

    Tally drawn = top, all;
    auto score_of = [&](float logit) { return (logit - top.best) * coldness; };
    if (temperature == 0) all.other = terms, all = row.total(all);
#pragma unroll 1
    for (float allowed = -1; temperature > 0; floor = nextafterf(drawn.value, INFINITY)) {
        Tally mine;
        mine.other = terms;
        row.each_from(floor, [&](int token, float logit) {
            float score = logit < floor ? -INFINITY : score_of(logit), noisy = score + gumbel(key, token);
            mine.mass += exp2_fast(score);
            if (score >= least && noisy > mine.best) mine.best = noisy, mine.id = token, mine.value = logit;
        });
        drawn = all = row.total(mine);
        if (top_p >= 1 || drawn.value >= top.best) break;
        if (allowed < 0) allowed = top_p * all.mass;
        mine = {};
        row.each_from(drawn.value,
                      [&](int, float logit) { mine.mass += logit > drawn.value ? exp2_fast(score_of(logit)) : 0; });
        if (!(row.total(mine).mass >= allowed) || drawn.id == INT_MAX) break;
    }
    float log_total = logf(all.other);

    if (writer) {
        int token = min(drawn.id, vocabulary - 1);
        ids[0] = tokens[sequence] = token, logprobs[0] = row.logits[token] - largest - log_total;
        positions[sequence] = (uint)position + 1;
        atomicOr(seen + token / 32, 1u << token % 32);
        __threadfence();
    }
    // The alternatives go by the model's own logits.
    Tally likely{INFINITY};
    for (int i = 1; i < columns; i++) {
        Tally mine;
        row.each([&](int token, float raw, float) {
            if (raw < likely.best || (raw == likely.best && token > likely.id)) mine.offer(raw, token, raw);
        });
        likely = row.total(mine);
        if (writer) ids[i] = likely.id, logprobs[i] = likely.best - largest - log_total;
    }
}
