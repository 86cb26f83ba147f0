// `delta_net` for prompts, in chunks of 64 tokens on tensor cores.
//
// Take a chunk's queries Q, keys K and values V as rows, and the memory S that it starts from. Let g[i] be the decay
// from its start through token i, and D[i, j] = g[i] / g[j] for j <= i. The recurrence then comes to
//     U = T (V - g K S)      where T = D * (inverse(I + beta * below_diagonal(K K')) beta)
//     O = g Q S + P U        where P = D * (Q K')
//     S = g[last] S + K' (D[last] U)
// T and P do not depend on S, so `prepare_chunks` makes them for all chunks at once. `scan_chunks` then takes each
// sequence's chunks in turn, and `finish_chunks` norms and gates O. S and all sums are float32, and factors float16.
//
// Chunks begin at positions that are multiples of 64, so that a pass which resumes at one gives the same bits.
// targets: sm_75+
// variants: KEY_HEADS=16 KEY_SIZE=128 HEADS=32 VALUE_SIZE=128 TILED=1 TAPS=4 STAGES=2 SCANNERS=2
#include "delta.cuh"

constexpr int CHUNK = 64, WARPS = 4, THREADS = 32 * WARPS;
constexpr int COLUMNS = 16 * SCANNERS; // a scanning block's share of S
constexpr int SPLITS = SIZE / COLUMNS;
// Of a token. It forgets as well as any less, and keeps the chunk's sums precise.
constexpr float LEAST_LOG_DECAY = -30;

// What a token passes from one kernel to the next, as pairs of float16. delta_net.py has its size.
struct KeyRow {
    uint query[SIZE / 2], key[SIZE / 2];
};
struct HeadRow {
    uint value[SIZE / 2]; // V, and then O
    uint t[CHUNK / 2], p[CHUNK / 2];
};
struct Mark {
    float log_decay; // log2(g)
    int saves;       // its target plus one, so that zeros mean none
};
struct TokenRow {
    KeyRow key_heads[KEY_HEADS];
    HeadRow heads[HEADS];
    Mark marks[HEADS];
};

// The token that would be the first of the run's first chunk.
DEVICE int origin_of(const Sequences& pass, Run run) {
    return run.first < run.end ? run.first - (pass.positions[run.first] & (CHUNK - 1)) : run.end;
}

// For a block of prepare_chunks. A sequence's blocks begin at first / CHUNK + 2 * sequence, which leaves room for all.
DEVICE Run run_of_block(const Sequences& pass, int block) {
    int sequence = 0;
    for (int next = 1, first = max(pass.starts[0], 0); next < pass.sequences; next++) {
        first = max(first, pass.starts[next]);
        if (min(first, pass.tokens) / CHUNK + 2 * next <= block) sequence = next;
    }
    return pass.run(sequence);
}

// The first channel of a key head's queries, of its keys, or from part 2 on of a head's values.
DEVICE int channel_of(int key_head, int part) {
    return part < 2 ? part * KEYS_AT + key_head * SIZE : VALUES_AT + head_of(key_head, part - 2) * SIZE;
}

// A warp convolves 16 tokens from `first` on, and 128 channels. `reals` has a bit for each input that it needs.
DEVICE void convolve_rows(uint2 (&results)[16], const float* x, const float* taps, const float* history, int source,
                          Run run, int first, uint reals, int channel, bool unit) {
    float4 inputs[16 + TAPS - 1];
    int oldest = first - (TAPS - 1);
    x += (int64_t)oldest * INPUTS + channel;
    UNROLL for (int i = 0; i < 16 + TAPS - 1; i++) inputs[i] =
        reals >> i & 1 ? load_vector(x + i * INPUTS) : zero_vector();
    if (source >= 0 && oldest < run.first) {
        history += ((source + 1ll) * (TAPS - 1) + oldest - run.first) * CHANNELS + channel;
        UNROLL for (int i = 0; i < 16 + TAPS - 1; i++) {
            int age = run.first - oldest - i;
            if (age > 0 && age < TAPS) inputs[i] = load_vector(history + i * CHANNELS);
        }
    }
    Window window;
    window.load_taps(taps + channel, CHANNELS);
    UNROLL for (int i = 0; i < TAPS - 1; i++) window.past[i] = inputs[i];
    float4* mixed = inputs + TAPS - 1;
    UNROLL for (int i = 0; i < 16; i++) {
        float4 input = mixed[i];
        mixed[i] = silu(window.mix(input));
        window.push(input);
    }
    if (unit) normalize<16>(mixed);
    UNROLL for (int i = 0; i < 16; i++) {
        float4 part = mixed[i];
        bool real = reals >> (i + TAPS - 1) & 1;
        results[i] = real ? make_uint2(pair_of(part.x, part.y), pair_of(part.z, part.w)) : make_uint2(0, 0);
    }
}

// For mma's b, from a `swizzled` tile whose rows are its columns: rows 8n to 8n + 15, and elements 16k to 16k + 15.
DEVICE uint4 load_columns(const uint8_t* tile, int n, int k) {
    int lane = lane_index();
    return load_matrices(tile + swizzled(8 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2, CHUNK));
}

DEVICE void mma_twice(float (*sums)[4], const uint* a, uint4 b) {
    mma(sums[0], a, b.x, b.y), mma(sums[1], a, b.z, b.w);
}

constexpr int PITCH = CHUNK + 4; // of the products, so that neighbouring rows lie in other banks

DEVICE uint4 packed(const float (&v)[8]) {
    return make_uint4(pair_of(v[0], v[1]), pair_of(v[2], v[3]), pair_of(v[4], v[5]), pair_of(v[6], v[7]));
}

// A thread makes one token's row of T and of P, from the products K K' and Q K'.
DEVICE void solve_row(HeadRow* to, int row, const float* key_products, const float* query_products,
                      const float* log_decays, const float* betas) {
    // Back substitution, eight elements at a time. t[i] is element `end - CHUNK + i`, so that the loop can stay rolled.
    float t[CHUNK];
    int top = (row | 31) + 1; // the rest of a warp's rows is zero, and is never multiplied
    UNROLL for (int i = 0; i < CHUNK; i++) t[i] = top - CHUNK + i == row;
#pragma unroll 1
    for (int end = top; end; end -= 8) {
        int first = end - 8;
        float* solved = t + CHUNK - 8;
        const float* corner = key_products + first * PITCH + first;
        UNROLL for (int m = 7; m >= 0; m--) {
            solved[m] *= betas[first + m];
            UNROLL for (int j = 0; j < m; j++) solved[j] -= solved[m] * corner[m * PITCH + j];
        }
        float known[8], ts[8], ps[8];
        UNROLL for (int j = 0; j < 8; j++) {
            float decay = first + j <= row ? exp2_fast(log_decays[row] - log_decays[first + j]) : 0;
            known[j] = solved[j], ts[j] = solved[j] * decay, ps[j] = query_products[row * PITCH + first + j] * decay;
        }
        *(uint4*)(to->t + first / 2) = packed(ts), *(uint4*)(to->p + first / 2) = packed(ps);
        UNROLL for (int back = 4; back <= CHUNK - 8; back += 4) {
            if (back % 8 && back > first) break;
            float* from = solved - back;
            float4 sum = make_float4(from[0], from[1], from[2], from[3]);
            UNROLL for (int m = 0; m < 8; m++) sum = sum + load_vector(corner + m * PITCH - back) * -known[m];
            from[8] = sum.x, from[9] = sum.y, from[10] = sum.z, from[11] = sum.w;
        }
    }
}

// The grid is [key heads, tokens / CHUNK + 2 * sequences].
KERNEL void __launch_bounds__(THREADS, 4)
    prepare_chunks(const float* x, const float* taps, const float* rate, const float* alpha_bias, const float* history,
                   const int* positions, int pages, int tokens, const int* starts, int sequences, const int* sources,
                   const int* targets, int slots, void* scratch) {
    SHARED float products[2][CHUNK * PITCH]; // Q K' and K K'. Before those it holds Q and K.
    SHARED float log_decays[GROUP][CHUNK], betas[GROUP][CHUNK];
    await_previous_kernel();
    Sequences pass = SEQUENCES;
    TokenRow* rows = (TokenRow*)scratch;
    int lane = lane_index(), warp = warp_index(), key_head = blockIdx.x;
    Run run = run_of_block(pass, blockIdx.y);
    int chunk = (int)blockIdx.y - (run.first / CHUNK + 2 * run.sequence), origin = origin_of(pass, run) + chunk * CHUNK;
    if (chunk < 0 || origin >= run.end) return;

    for (int member = warp; member < GROUP; member += WARPS) {
        int head = head_of(key_head, member);
        float total = 0;
        UNROLL for (int row = lane; row < CHUNK + lane; row += 32) {
            int64_t token = origin + row;
            bool real = run.holds(token) && pass.real(token);
            float alpha = real ? x[token * INPUTS + ALPHAS_AT + head] + alpha_bias[head] : 0;
            float sum = real ? fmaxf(rate[head] * LOG2_E * softplus(alpha), LEAST_LOG_DECAY) : 0;
            UNROLL for (int step = 1; step < 32; step *= 2) {
                float earlier = __shfl_up_sync(ALL_LANES, sum, step);
                if (lane >= step) sum += earlier;
            }
            sum += total, total = __shfl_sync(ALL_LANES, sum, 31);
            log_decays[member][row] = sum;
            betas[member][row] = real ? fast_logistic(x[token * INPUTS + BETAS_AT + head]) : 0;
            Mark mark = {sum, real ? pass.target(token) + 1 : 0};
            if (run.holds(token)) rows[token].marks[head] = mark;
        }
    }

    int first = origin + 16 * warp, source = pass.source(run.sequence), needed = first - (TAPS - 1) + lane;
    uint reals = __ballot_sync(ALL_LANES, run.holds(needed) && pass.real(needed));
    uint8_t *queries = (uint8_t*)products[0], *keys = (uint8_t*)products[1];
#pragma unroll 1
    for (int part = 0; part < 2 + GROUP; part++) {
        bool is_value = part >= 2;
        int head = is_value ? head_of(key_head, part - 2) : 0;
        uint2 results[16];
        convolve_rows(results, x, taps, history, source, run, first, reals, channel_of(key_head, part) + 4 * lane,
                      !is_value);
        TokenRow* row = rows + first;
        uint2* to =
            (uint2*)(is_value ? row->heads[head].value : row->key_heads[key_head].query + part * SIZE / 2) + lane;
        UNROLL for (int i = 0; i < 16; i++) {
            int at = swizzled(16 * warp + i, lane / 2, CHUNK) + lane % 2 * 8;
            if (!is_value) *(uint2*)((part ? keys : queries) + at) = results[i];
            if (run.holds(first + i)) to[i * sizeof(TokenRow) / sizeof(uint2)] = results[i];
        }
    }
    __syncthreads();

    float sums[2][CHUNK / 8][4] = {};
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
        int at = swizzled(16 * warp + lane % 16, 2 * k + lane / 16, CHUNK);
        uint4 query = load_matrices(queries + at), key = load_matrices(keys + at);
        UNROLL for (int n = 0; n < CHUNK / 8; n += 2) {
            uint4 b = load_columns(keys, n, k);
            mma_twice(sums[0] + n, &query.x, b), mma_twice(sums[1] + n, &key.x, b);
        }
    }
    __syncthreads();
    UNROLL for (int part = 0; part < 2; part++) {
        UNROLL for (int n = 0; n < CHUNK / 8; n++) {
            float* to = products[part] + (16 * warp + lane / 4) * PITCH + 8 * n + lane % 4 * 2;
            *(float2*)to = make_float2(sums[part][n][0], sums[part][n][1]);
            *(float2*)(to + 8 * PITCH) = make_float2(sums[part][n][2], sums[part][n][3]);
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int member = threadIdx.x / CHUNK, row = threadIdx.x % CHUNK; member < GROUP; member += THREADS / CHUNK) {
        if (!run.holds(origin + row)) break;
        HeadRow* to = rows[origin + row].heads + head_of(key_head, member);
        solve_row(to, row, products[1], products[0], log_decays[member], betas[member]);
    }
}

// A chunk in shared memory, as `swizzled` tiles. Rows outside the run are zeros. delta_net.py has its size.
struct Stage {
    uint8_t queries[CHUNK * SIZE * 2], keys[CHUNK * SIZE * 2], values[CHUNK * 128];
    uint8_t t[CHUNK * CHUNK * 2], p[CHUNK * CHUNK * 2];
    Mark marks[CHUNK];
};

// 16 bytes, or zeros if they do not exist.
DEVICE void fetch_piece(void* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
#else
    *(uint4*)to = exists ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
#endif
}

DEVICE void await_pieces() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// All of a stage but its marks, by CHUNK threads. Eight of them take a row's panel.
DEVICE void fetch_chunk(Stage& stage, const TokenRow* rows, Run run, int origin, int head, int split) {
    int piece = threadIdx.x % 8;
    UNROLL for (int down = 0; down < CHUNK; down += CHUNK / 8) {
        int row = threadIdx.x % CHUNK / 8 + down, at = swizzled(row, piece, CHUNK);
        bool exists = run.holds(origin + row);
        const TokenRow* from = rows + (exists ? origin + row : run.first);
        const KeyRow* shared = from->key_heads + key_head_of(head);
        const HeadRow* own = from->heads + head;
        UNROLL for (int panel = 0; panel < 2; panel++) {
            fetch_piece(stage.queries + at + panel * CHUNK * 128, shared->query + 32 * panel + 4 * piece, exists);
            fetch_piece(stage.keys + at + panel * CHUNK * 128, shared->key + 32 * panel + 4 * piece, exists);
        }
        if (piece < COLUMNS / 8) fetch_piece(stage.values + at, own->value + split * COLUMNS / 2 + 4 * piece, exists);
        fetch_piece(stage.t + at, own->t + 4 * piece, exists), fetch_piece(stage.p + at, own->p + 4 * piece, exists);
    }
}

// A scanning warp has 16 columns of S, V, U and O, and holds each transposed, as mma's sums. So what one product gives
// is the next one's `a` as it lies. With g = lane / 4 and t = lane % 4, tile[n][2h + c] is column 2g + h of row
// 8n + 2t + c.
DEVICE void as_factor(uint (&a)[4], const float (*tiles)[4]) {
    UNROLL for (int i = 0; i < 4; i++) a[i] = pair_of(tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1]);
}

// sums += lower * factor, for T or P.
DEVICE void add_triangle(float (&sums)[CHUNK / 8][4], const uint8_t* lower, const float (&factor)[CHUNK / 8][4]) {
    UNROLL for (int k = 0; k < CHUNK / 16; k++) {
        uint a[4];
        as_factor(a, factor + 2 * k);
        UNROLL for (int n = 2 * k; n < CHUNK / 8; n += 2) mma_twice(sums + n, a, load_columns(lower, n, k));
    }
}

DEVICE void store_tile(float* memory, int n, const float (&tile)[4]) {
    UNROLL for (int c = 0; c < 2; c++) * (float2*)(memory + (8 * n + c) * SIZE) = make_float2(tile[c], tile[2 + c]);
}

// S after the chunk's token `last`. It replaces `state` if IN_PLACE, and otherwise goes to `saved`.
template <bool IN_PLACE>
DEVICE void advance(float (&state)[SIZE / 8][4], const float (&u)[CHUNK / 8][4], const Stage& stage, int last,
                    float* saved) {
    int lane = lane_index();
    float log_decay = stage.marks[last].log_decay, decay = exp2_fast(log_decay), weighted[CHUNK / 8][4];
    UNROLL for (int i = 0; i < CHUNK / 4; i++) {
        int n = i / 2, c = i % 2, row = 8 * n + lane % 4 * 2 + c;
        float weight = row <= last ? exp2_fast(log_decay - stage.marks[row].log_decay) : 0;
        weighted[n][c] = u[n][c] * weight, weighted[n][2 + c] = u[n][2 + c] * weight;
    }
    uint a[CHUNK / 16][4];
    UNROLL for (int k = 0; k < CHUNK / 16; k++) as_factor(a[k], weighted + 2 * k);
    UNROLL for (int n = 0; n < SIZE / 8; n += 2) {
        float sums[2][4];
        UNROLL for (int i = 0; i < 8; i++) sums[i / 4][i % 4] = state[n + i / 4][i % 4] * decay;
        UNROLL for (int k = 0; k < CHUNK / 16; k++)
            mma_twice(sums, a[k], load_matrices<true>(stage.keys + swizzled(16 * k + lane % 16, n + lane / 16, CHUNK)));
        if (IN_PLACE) {
            UNROLL for (int i = 0; i < 8; i++) state[n + i / 4][i % 4] = sums[i / 4][i % 4];
        } else {
            store_tile(saved, n, sums[0]), store_tile(saved, n + 1, sums[1]);
        }
    }
}

// U and O of a chunk.
DEVICE void recall(float (&u)[CHUNK / 8][4], float (&o)[CHUNK / 8][4], const float (&state)[SIZE / 8][4],
                   const Stage& stage, int warp) {
    int lane = lane_index();
    float errors[CHUNK / 8][4] = {};
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
        uint a[4];
        as_factor(a, state + 2 * k);
        UNROLL for (int n = 0; n < CHUNK / 8; n += 2) {
            mma_twice(errors + n, a, load_columns(stage.keys, n, k));
            mma_twice(o + n, a, load_columns(stage.queries, n, k));
        }
    }
    UNROLL for (int i = 0; i < CHUNK / 4; i++) {
        int n = i / 2, c = i % 2, row = 8 * n + lane % 4 * 2 + c;
        float decay = exp2_fast(stage.marks[row].log_decay);
        uint values = *(const uint*)(stage.values + swizzled(row, 2 * warp + lane / 16, CHUNK) + lane / 4 % 4 * 4);
        UNROLL for (int h = 0; h < 2; h++) {
            errors[n][2 * h + c] = pair_member(values, h) - errors[n][2 * h + c] * decay;
            o[n][2 * h + c] *= decay;
        }
    }
    add_triangle(u, stage.t, errors);
    add_triangle(o, stage.p, u);
}

// As __syncthreads, for warps that come to it from different places.
DEVICE void sync_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

// The warps after the scanning ones fill the stages. Both kinds pass the same barriers.
DEVICE void fetch_chunks(Stage* stages, const TokenRow* rows, Run run, int origin, int head, int split) {
#pragma unroll 1
    for (int turn = 0; origin < run.end; origin += CHUNK, turn++) {
        Stage& stage = stages[turn % STAGES];
        int row = threadIdx.x % CHUNK;
        fetch_chunk(stage, rows, run, origin, head, split);
        Mark none = {0, 0};
        stage.marks[row] = run.holds(origin + row) ? rows[origin + row].marks[head] : none;
        await_pieces();
        sync_warps();
        if (STAGES == 1) sync_warps();
    }
}

// The grid is [HEADS * SPLITS and then blocks that save the history, sequences].
KERNEL void __launch_bounds__(32 * SCANNERS + CHUNK)
    scan_chunks(const float* x, float* history, float* memory, const int* positions, int pages, int tokens,
                const int* starts, int sequences, const int* sources, const int* targets, int slots, void* scratch) {
    extern __shared__ __align__(128) uint8_t room[];
    await_previous_kernel();
    Sequences pass = SEQUENCES;
    int lane = lane_index(), warp = warp_index(), head = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS;
    if (head >= HEADS) {
        int channel = ((blockIdx.x - HEADS * SPLITS) * (blockDim.x / 32) + warp) * SIZE;
        if (channel < CHANNELS) save_history(x, history, pass, blockIdx.y, channel);
        return;
    }
    Stage* stages = (Stage*)room;
    TokenRow* rows = (TokenRow*)scratch;
    Run run = pass.run(blockIdx.y);
    int origin = origin_of(pass, run), source = pass.source(run.sequence);
    if (origin >= run.end) return;
    if (warp >= SCANNERS) {
        fetch_chunks(stages, rows, run, origin, head, split);
        return;
    }

    constexpr int64_t SLOT = HEADS * HEAD_FLOATS;
    int column = split * COLUMNS + 16 * warp + lane / 4 * 2;
    memory += head * HEAD_FLOATS + lane % 4 * 2 * SIZE + column;
    float state[SIZE / 8][4];
    UNROLL for (int i = 0; i < SIZE / 4; i++) {
        int n = i / 2, c = i % 2;
        float2 both = source < 0 ? make_float2(0, 0) : *(const float2*)(memory + source * SLOT + (8 * n + c) * SIZE);
        state[n][c] = both.x, state[n][2 + c] = both.y;
    }

#pragma unroll 1
    for (int turn = 0; origin < run.end; origin += CHUNK, turn++) {
        const Stage& stage = stages[turn % STAGES];
        sync_warps();
        float u[CHUNK / 8][4] = {}, o[CHUNK / 8][4] = {};
        recall(u, o, state, stage, warp);
        UNROLL for (int i = 0; i < CHUNK / 4; i++) {
            int n = i / 2, c = i % 2, token = origin + 8 * n + lane % 4 * 2 + c;
            if (run.holds(token)) rows[token].heads[head].value[column / 2] = pair_of(o[n][c], o[n][2 + c]);
        }

        int last = min(run.end - origin, CHUNK) - 1;
        for (int first = 0; first < last; first += 32) {
            uint saving = __ballot_sync(ALL_LANES, first + lane < last && stage.marks[first + lane].saves);
            for (; saving; saving &= saving - 1) {
                int row = first + __ffs(saving) - 1;
                advance<false>(state, u, stage, row, memory + (stage.marks[row].saves - 1) * SLOT);
            }
        }
        advance<true>(state, u, stage, last, memory);
        int saves = stage.marks[last].saves;
        if (saves) {
            UNROLL for (int n = 0; n < SIZE / 8; n++) store_tile(memory + (saves - 1) * SLOT, n, state[n]);
        }
        if (STAGES == 1) sync_warps();
    }
}

// A block for each token, and a warp for each four of its heads.
KERNEL void finish_chunks(const float* x, const float* norm, float epsilon, const int* positions, int pages, int tokens,
                          const int* starts, int sequences, const int* sources, const int* targets, int slots,
                          const void* scratch, float* out) {
    constexpr int AT_ONCE = 4;
    await_previous_kernel();
    Sequences pass = SEQUENCES;
    int64_t token = blockIdx.x;
    int lane = lane_index(), first = AT_ONCE * warp_index();
    const TokenRow* row = (const TokenRow*)scratch + token;
    uint2 recalled[AT_ONCE];
    float4 gates[AT_ONCE], weight = load_vector(norm + 4 * lane);
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int head = min(first + i, HEADS - 1);
        recalled[i] = ((const uint2*)row->heads[head].value)[lane];
        gates[i] = load_vector(x + token * INPUTS + GATES_AT + head * SIZE + 4 * lane);
    }
    bool real = pass.sequence_of(token) >= 0;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        uint2 pairs = recalled[i];
        float4 wide = make_float4(pair_member(pairs.x, 0), pair_member(pairs.x, 1), pair_member(pairs.y, 0),
                                  pair_member(pairs.y, 1));
        wide = wide * QUERY_SCALE;
        float4 result = wide * weight * silu(gates[i]) * rsqrtf(warp_sum(sum_of_squares(wide)) / SIZE + epsilon);
        if (first + i < HEADS)
            ((float4*)(out + (token * HEADS + first + i) * SIZE))[lane] = real ? result : zero_vector();
    }
}
