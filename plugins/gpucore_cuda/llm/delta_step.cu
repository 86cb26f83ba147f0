// `delta_net` for a few tokens of each sequence, in one launch and in float32. The grid is [heads, sequences].
//
// A block holds its head's memory in registers, fetched while the kernel ahead still runs (PDL). A warp has 16 rows,
// and a lane four columns. One pass over them gives what they recall for the key and for the query.
//
// The heads of a group read the same history of queries and keys, so none may overwrite it before all have it. With
// CLUSTERED they meet at a barrier for that. Otherwise `save_histories` follows as a launch of its own.
// targets: sm_75+
// variants: KEY_HEADS=16 KEY_SIZE=128 HEADS=32 VALUE_SIZE=128 TILED=1 TAPS=4 CLUSTERED=1 DRY_RUN=1
#include "delta.cuh"

constexpr int WARPS = 8, ROWS = SIZE / WARPS;
constexpr int QUERY = 0, KEY = 1, VALUE = 2, PARTS = 3; // the warps that convolve them
constexpr int WEIGHER = 3, FINISHER = WARPS - 1;        // those that work out the decay, and the result

#if CLUSTERED && __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)
DEVICE void sync_group() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
#else
#define CLUSTER_OF(blocks)
DEVICE void sync_group() {}
#endif

DEVICE float4 sum_over_warps(const float4 (&partials)[WARPS][32]) {
    float4 sum = partials[0][lane_index()];
    UNROLL for (int warp = 1; warp < WARPS; warp++) sum = sum + partials[warp][lane_index()];
    return sum;
}

// The product ahead and the one behind must each fit beside it, which plans.py's footprints allow for 112 registers.
// A step takes about as long as fetching its instructions, so with DRY_RUN a dry run does that beforehand.
KERNEL void CLUSTER_OF(GROUP) __maxnreg__(112)
    delta_step(const float* x, EARLY const float* taps, EARLY const float* rate, EARLY const float* alpha_bias,
               EARLY const float* norm, float epsilon, EARLY float* history, EARLY float* memory,
               EARLY const int* positions, int pages, int tokens, OPTIONAL EARLY const int* starts, int sequences,
               EARLY const int* sources, EARLY const int* targets, int slots, float* out) {
    SHARED Window windows[PARTS][32];
    SHARED float4 mixed[PARTS][32], weights[32], for_key[WARPS][32], for_query[WARPS][32];
    SHARED float2 settings, factors; // the rate and the bias; the decay and the strength of the change
    release_next_kernel();
    Sequences pass = SEQUENCES;
    int lane = lane_index(), warp = warp_index(), sequence = blockIdx.y;
    int key_head = blockIdx.x / GROUP, member = blockIdx.x % GROUP, head = head_of(key_head, member);
    int source = pass.source(sequence);
    Run run = pass.run(sequence);
    while (run.end > run.first && !pass.real(run.end - 1)) run.end--;
    if (run.end == run.first) source = -1;

    // Of x. The first warps take a channel of the convolution from there, and the others a gate.
    int column = 4 * lane + (warp < VALUE ? warp * KEYS_AT + key_head * SIZE
                                          : (warp == VALUE ? VALUES_AT : GATES_AT) + head * SIZE);
    if (warp < PARTS) {
        Window window;
        window.load_taps(taps + column, CHANNELS), window.load(history + column, CHANNELS, source);
        windows[warp][lane] = window;
    }
    if (warp == WEIGHER && !lane) settings = make_float2(rate[head] * LOG2_E, alpha_bias[head]);
    if (warp == FINISHER) weights[lane] = load_vector(norm + 4 * lane);
    float4 state[ROWS];
    float4* mine = (float4*)(memory + head * HEAD_FLOATS + warp * ROWS * SIZE) + lane;
    constexpr int64_t SLOT = HEADS * HEAD_FLOATS / 4;
    UNROLL for (int i = 0; i < ROWS; i++) state[i] = source < 0 ? zero_vector() : __ldcg(mine + source * SLOT + 32 * i);
    sync_group();
    out += head * SIZE + 4 * lane;

    int begin = uniform(run.first - DRY_RUN); // or the compiler would give the dry run instructions of its own
#pragma unroll 1
    for (int token = begin; token < run.end; token++) {
        bool dry = token < run.first, real = !dry && pass.real(token);
        int target = dry ? -1 : pass.target(token);
        const float* row = x + (int64_t)token * INPUTS;
        float4 input = zero_vector();
        float alpha = 0, beta = 0;
        if (!dry) {
            await_previous_kernel();
            input = load_vector(row + column), alpha = row[ALPHAS_AT + head], beta = row[BETAS_AT + head];
        }
        if (!real) input = zero_vector();
        if (warp < PARTS) {
            Window& window = windows[warp][lane];
            float4 part = silu(window.mix(input));
            mixed[warp][lane] = warp == VALUE ? part : unit_length(part);
            if (!dry) window.push(input);
        }
        if (warp == WEIGHER && !lane) {
            float decay = exp2_fast(settings.x * softplus(alpha + settings.y));
            factors = real ? make_float2(decay, fast_logistic(beta)) : make_float2(1, 0);
        }
        __syncthreads();

        const float *queries = (float*)mixed[QUERY] + warp * ROWS, *keys = (float*)mixed[KEY] + warp * ROWS;
        float4 known = zero_vector(), recalled = zero_vector();
        UNROLL for (int i = 0; i < ROWS; i++) known = known + state[i] * keys[i],
                                              recalled = recalled + state[i] * queries[i];
        for_key[warp][lane] = known, for_query[warp][lane] = recalled;
        __syncthreads();

        float decay = factors.x, strength = factors.y;
        float4 change = (mixed[VALUE][lane] + sum_over_warps(for_key) * -decay) * strength;
        float4* saved = mine + target * SLOT;
        UNROLL for (int i = 0; i < ROWS; i++) {
            state[i] = state[i] * decay + change * keys[i];
            if (target >= 0) saved[32 * i] = state[i];
        }
        if (warp == FINISHER) {
            float overlap = warp_sum(sum_of(mixed[QUERY][lane] * mixed[KEY][lane]));
            recalled = sum_over_warps(for_query) * decay + change * overlap;
            float4 result = norm_and_gate(recalled, weights[lane], epsilon, input);
            if (!dry) *(float4*)(out + (int64_t)token * HEADS * SIZE) = real ? result : zero_vector();
        }
        if (CLUSTERED && target >= 0 && (warp == VALUE || (warp < VALUE && !member)))
            windows[warp][lane].save(history + column, CHANNELS, target);
        if (token + 1 < run.end) __syncthreads();
    }

    // What is left is padding: up to the next sequence, and before the first.
    await_previous_kernel();
    int next = sequence + 1 == sequences ? tokens : pass.run(sequence + 1).first;
    for (int64_t token = run.end + warp; token < next; token += WARPS)
        *(float4*)(out + token * HEADS * SIZE) = zero_vector();
    for (int64_t token = warp; !sequence && token < run.first; token += WARPS)
        *(float4*)(out + token * HEADS * SIZE) = zero_vector();
}

// The grid is [CHANNELS / SIZE, sequences], of single warps.
KERNEL void save_histories(const float* x, float* history, const int* positions, int pages, int tokens,
                           OPTIONAL const int* starts, int sequences, const int* sources, const int* targets,
                           int slots) {
    await_previous_kernel();
    Sequences pass = SEQUENCES;
    save_history(x, history, pass, blockIdx.y, blockIdx.x * SIZE);
}
