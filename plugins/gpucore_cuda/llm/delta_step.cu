// `delta_net` for a few tokens of each sequence, in one launch and in float32. The grid is [heads * SPLITS, sequences].
//
// A block holds some columns of a head's memory in registers, fetched while the kernel ahead still runs (PDL). That one
// keeps memory busy, so each read takes microseconds, and as few as can be depend on one another.
//
// It takes ROUND tokens at a time. Four warps first work out all that does not depend on the memory. For each token,
// one pass then gives what the memory recalls for the key and for the query.
//
// The blocks of a key head read the same history, so none may overwrite it before all have it. With CLUSTERED they meet
// at a barrier for that. Otherwise SPLITS is 1, and `save_histories` follows as a launch of its own.
// targets: sm_75+
// variants: KEY_HEADS=16 KEY_SIZE=128 HEADS=32 VALUE_SIZE=128 TILED=1 TAPS=4 CLUSTERED=0 SPLITS=1 ROUND=1
#include "delta.cuh"

// A thread has four columns of ROWS rows. A row of the block is whole cache lines, which are written far faster.
constexpr int WARPS = SPLITS == 4 ? 4 : 8, ACROSS = 32 / SPLITS, ROWS = SIZE * ACROSS / (32 * WARPS);
constexpr int QUERY = 0, KEY = 1, VALUE = 2, GATE = 3, PARTS = 4; // and the warps that prepare them
constexpr int64_t SLOT = HEADS * HEAD_FLOATS / 4;
static_assert(ROUND <= WARPS, "a warp finishes a token");

// It orders no access to global memory, since that would wait for the reads that are under way.
#if CLUSTERED
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)
DEVICE void sync_group() {
    __syncthreads();
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                     : "memory");
}
#else
#define CLUSTER_OF(blocks)
DEVICE void sync_group() { __syncthreads(); }
#endif

// Adds up each token's sum of squares over the blocks of a head. A barrier would also wait for the memory's stores.
struct Exchange {
    float squares[ROUND][SPLITS];
    uint64_t barrier;

#if SPLITS > 1
    static METHOD void* in_block(void* mine, int rank) {
        asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(rank));
        return mine;
    }
    METHOD void open() { asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(&barrier)) : "memory"); }

    // For the warps that finish the round's tokens, one each.
    METHOD float total(float sum, int token, int tokens, int rank, int turn) {
        int split = rank % SPLITS, peer = rank - split + lane_index();
        uint at = shared_address(&barrier), bytes = tokens * sizeof squares[0], done = 0;
        if (lane_index() < SPLITS)
            asm volatile("st.async.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"l"(
                             in_block(squares[token] + split, peer)),
                         "f"(sum), "l"(in_block(&barrier, peer))
                         : "memory");
        if (!threadIdx.x)
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
        while (!done)
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                         : "=r"(done)
                         : "r"(at), "r"(turn % 2)
                         : "memory");
        sum = 0;
        UNROLL for (int each = 0; each < SPLITS; each++) sum += squares[token][each];
        return sum;
    }
#else
    METHOD void open() {}
    METHOD float total(float sum, int token, int tokens, int rank, int turn) { return sum; }
#endif
};

// Lane t has this for the round's token t.
struct Round {
    int target;
    bool real;
};

DEVICE Round round_at(const Sequences& pass, Run run, int first) {
    Round round = {-1, false};
    int token = first + lane_index();
    if (lane_index() < ROUND && token < run.end) round.target = pass.target(token), round.real = pass.real(token);
    return round;
}

// What a thread's rows recall for a key or a query.
DEVICE float4 recall(const float4 (&state)[ROWS], const float* key) {
    float4 sum = state[0] * key[0];
    UNROLL for (int i = 1; i < ROWS; i++) sum = sum + state[i] * key[i];
    return sum;
}

DEVICE float4 sum_over_warps(const float4 (&partials)[WARPS][ACROSS]) {
    float4 sum = partials[0][lane_index() % ACROSS];
    UNROLL for (int warp = 1; warp < WARPS; warp++) sum = sum + partials[warp][lane_index() % ACROSS];
    return sum;
}

// The product ahead and the one behind must each fit beside it, which plans.py's footprints allow for 112 registers.
KERNEL void CLUSTER_OF(GROUP* SPLITS) __maxnreg__(112)
    delta_step(const float* x, EARLY const float* taps, EARLY const float* rate, EARLY const float* alpha_bias,
               EARLY const float* norm, float epsilon, EARLY float* history, EARLY float* memory,
               EARLY const int* positions, int pages, int tokens, OPTIONAL EARLY const int* starts, int sequences,
               EARLY const int* sources, EARLY const int* targets, int slots, float* out) {
    SHARED Window windows[GATE][32];
    SHARED float4 parts[ROUND][PARTS][32], weights[32];
    SHARED float4 for_query[ROUND][WARPS][ACROSS], for_key[ROUND > 1 ? 2 : 1][WARPS][ACROSS];
    SHARED float2 settings, factors[ROUND]; // the rate and the bias; the decay and the strength of the change
    SHARED Exchange exchange;
    release_next_kernel();
    if (ROUND == 1) starts = nullptr;
    Sequences pass = SEQUENCES;
    // Sequences with no tokens come last in a pass. They go first here, to be gone before the others take their room.
    int lane = lane_index(), warp = warp_index(), sequence = sequences - 1 - blockIdx.y;
    int rank = blockIdx.x % (GROUP * SPLITS), split = rank % SPLITS, key_head = blockIdx.x / (GROUP * SPLITS);
    int head = head_of(key_head, rank / SPLITS), source = pass.source(sequence);
    Run run = pass.run(sequence);
    if (sequence && run.first == run.end) return;
    Round round = round_at(pass, run, run.first);

    int quad = split * ACROSS + lane % ACROSS, first_row = threadIdx.x / ACROSS * ROWS;
    int column = 4 * lane + (warp < VALUE ? warp * KEYS_AT + key_head * SIZE
                                          : (warp == VALUE ? VALUES_AT : GATES_AT) + head * SIZE);
    Window fetched;
    if (warp < GATE) fetched.load_taps(taps + column, CHANNELS), fetched.load(history + column, CHANNELS, source);
    float4 state[ROWS];
    float4* mine = (float4*)(memory + head * HEAD_FLOATS + first_row * SIZE) + quad;
    const float4* from = mine + source * SLOT;
    UNROLL for (int i = 0; i < ROWS; i++) state[i] = source < 0 ? zero_vector() : __ldcs(from + 32 * i);
    if (warp < GATE) windows[warp][lane] = fetched;
    if (warp == GATE) {
        float2 own = make_float2(rate[head] * LOG2_E, alpha_bias[head]);
        weights[lane] = load_vector(norm + 4 * lane);
        if (!lane) settings = own, exchange.open();
    }
    bool keeps_history = CLUSTERED && (warp == VALUE ? !split : !rank);
    int last_end = starts && !sequence ? pass.run(sequences - 1).end : tokens;
    float4* results = (float4*)(out + head * SIZE) + quad;

#pragma unroll 1
    for (int first = run.first, turn = 0; first < run.end; first += ROUND, turn++) {
        int count = min(run.end - first, ROUND);
        if (turn) round = round_at(pass, run, first);
        uint reals = __ballot_sync(ALL_LANES, round.real);
        sync_group();
        await_previous_kernel();

        const float* row = x + (int64_t)first * INPUTS;
        float4 inputs[ROUND];
        UNROLL for (int t = 0; t < ROUND; t++) inputs[t] =
            warp < PARTS && reals >> t & 1 ? load_vector(row + t * INPUTS + column) : zero_vector();
        if (warp < GATE) {
            Window& window = windows[warp][lane];
            float4 mixed[ROUND];
            UNROLL for (int t = 0; t < ROUND; t++) {
                mixed[t] = silu(window.mix(inputs[t]));
                window.push(inputs[t]);
                int target = __shfl_sync(ALL_LANES, round.target, t);
                if (keeps_history && target >= 0) window.save(history + column, CHANNELS, target);
            }
            if (warp != VALUE) normalize<ROUND>(mixed);
            UNROLL for (int t = 0; t < ROUND; t++) parts[t][warp][lane] = mixed[t];
        } else if (warp == GATE) {
            bool real = reals >> lane & 1;
            row += lane * INPUTS + head;
            float alpha = real ? row[ALPHAS_AT] : 0, beta = real ? row[BETAS_AT] : 0;
            UNROLL for (int t = 0; t < ROUND; t++) parts[t][GATE][lane] = silu(inputs[t]) * weights[lane];
            float decay = exp2_fast(settings.x * softplus(alpha + settings.y));
            if (lane < ROUND) factors[lane] = real ? make_float2(decay, fast_logistic(beta)) : make_float2(1, 0);
        }
        __syncthreads();

        float overlap = warp_sum(sum_of(parts[warp % ROUND][QUERY][lane] * parts[warp % ROUND][KEY][lane]));
        float4 own_change = zero_vector(); // for the token that this warp finishes
#pragma unroll 1
        for (int t = 0; t < count; t++) {
            const float *query = (float*)parts[t][QUERY] + first_row, *key = (float*)parts[t][KEY] + first_row;
            float4 sums[2] = {recall(state, query), recall(state, key)};
            warp_sums<ACROSS, 8>((float*)sums);
            if (lane < ACROSS) for_query[t][warp][lane] = sums[0], for_key[t % 2][warp][lane] = sums[1];
            __syncthreads();
            float decay = factors[t].x, strength = factors[t].y;
            float4 change = (parts[t][VALUE][quad] + sum_over_warps(for_key[t % 2]) * -decay) * strength;
            int target = __shfl_sync(ALL_LANES, round.target, t);
            float4* to = mine + target * SLOT;
            UNROLL for (int i = 0; i < ROWS; i++) state[i] = state[i] * decay + change * key[i];
            if (target >= 0) {
                UNROLL for (int i = 0; i < ROWS; i++) __stcs(to + 32 * i, state[i]);
            }
            if (warp == t) own_change = change;
        }
        if (warp < count) {
            float4 recalled = (sum_over_warps(for_query[warp]) * factors[warp].x + own_change * overlap) * QUERY_SCALE;
            float squares = exchange.total(warp_sum<ACROSS, 1>(sum_of_squares(recalled)), warp, count, rank, turn);
            float4 result = recalled * parts[warp][GATE][quad] * rsqrtf(squares / SIZE + epsilon);
            if (lane < ACROSS)
                results[(int64_t)(first + warp) * HEADS * SIZE / 4] = reals >> warp & 1 ? result : zero_vector();
        }
    }

    if (!starts || sequence) return;
    await_previous_kernel();
    for (int64_t token = threadIdx.x / ACROSS; token < tokens; token += 32 * WARPS / ACROSS) {
        if (token < run.first || token >= last_end) results[token * HEADS * SIZE / 4] = zero_vector();
    }
}

// The grid is [CHANNELS / SIZE, sequences], of single warps.
KERNEL void save_histories(const float* x, float* history, const int* positions, int pages, int tokens,
                           OPTIONAL const int* starts, int sequences, const int* sources, const int* targets,
                           int slots) {
    await_previous_kernel();
    Sequences pass = SEQUENCES;
    save_history(x, history, pass, blockIdx.y, blockIdx.x * SIZE);
}
