// Attention for the next token of each sequence. The grid is [KV heads * teams * slices, splits, sequences], where a
// team is up to eight of the GROUP query heads that share a KV head (GQA).
// A block mixes one SLICE of the values' elements.
//
// Each warp takes 16 cached tokens at a time through its own shared memory, as the rows of mma, with the queries as its
// columns. A block merges its warps. A long sequence is split over several blocks, and the last to finish merges those.
// clang-format off
// targets: sm_75+
// variants: SIZE=128 SLICE=64 GROUP=4 TURNED=64 INTERLEAVED=0 KV_PARTS=2 GATED=1 SINKS=1 V_NORM=1 TEMPERATURE=1 WARPS=8 ASYNC=1 DRY_RUN=1
// clang-format on
#include "extras.cuh"
#include "partials.cuh"

constexpr int CHUNK = 16, TEAM = GROUP < 8 ? GROUP : 8, TEAMS = ceil_div(GROUP, TEAM);
constexpr int SLICES = ROOM / SLICE, KEY_BYTES = CHUNK * ROOM * 2, WARP_BYTES = KEY_BYTES + CHUNK * SLICE * 2;
constexpr int PANEL_BYTES = CHUNK * 128; // of `swizzled`
constexpr int ALONE = 2 * WARPS;         // so many chunks take less time than merging blocks
constexpr int RECORD = record_floats(SLICE);
constexpr int KEPT = SIZE < SLICE ? SIZE : SLICE;         // of a slice's elements
constexpr bool ONE_ROUND = TEAM * KEPT <= 4 * WARPS * 32; // whether each thread delivers at most once

// Counts arrivals in memory that nobody has cleared. A count carries a mark that no float32 or float16 result has.
struct Arrivals {
    static constexpr uint64_t MARK = 0x7fd57e3bfff7ull;
    uint64_t* word;

    METHOD void open(uint64_t seen) const {
        if (seen >> 16 != MARK) atomicCAS(word, seen, MARK << 16);
    }
    METHOD bool arrive_last(int expected) const {
        uint64_t before;
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
        if ((ushort)before + 1 < expected) return false;
        *word = 0;
        return true;
    }
};

DEVICE uint transposed(uint pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// scores[2h + c] is for token lane / 4 + 8h and head 2 * (lane % 4) + c. Lane i gives query i % 8.
DEVICE void score(float (&scores)[4], const uint8_t* keys, const half* query) {
    int lane = lane_index();
    float more[4] = {};
    UNROLL for (int j = 0; j < ceil_div(SIZE, 32); j++) {
        uint4 q = load_matrices(query + 32 * j + lane / 8 * 8);
        uint4 first = load_matrices(keys + swizzled(lane % 16, j % 2 * 4 + lane / 16, CHUNK) + j / 2 * PANEL_BYTES);
        uint4 second =
            load_matrices(keys + swizzled(lane % 16, j % 2 * 4 + 2 + lane / 16, CHUNK) + j / 2 * PANEL_BYTES);
        mma(scores, &first.x, q.x, q.y), mma(more, &second.x, q.z, q.w);
    }
    UNROLL for (int i = 0; i < 4; i++) scores[i] += more[i];
}

// sums[n][2h + c] is element 16n + 8h + lane / 4 of the same heads.
DEVICE void mix(float (&sums)[SLICE / 16][4], const uint8_t* values, const float (&weights)[4]) {
    int lane = lane_index();
    uint b0 = transposed(pair_of(weights[0], weights[1])), b1 = transposed(pair_of(weights[2], weights[3]));
    UNROLL for (int n = 0; n < SLICE / 16; n++) {
        uint4 a = load_matrices<true>(values + swizzled(lane % 8 + lane / 16 * 8, 2 * n + lane / 8 % 2, CHUNK));
        mma(sums[n], &a.x, b0, b1);
    }
}

// A short sequence takes about as long as fetching the instructions, so with DRY_RUN a dry run does that beforehand.
// It writes the cache through `new_keys` and `new_values`, so that a layer which only reads it does not count as a
// writer.
KERNEL void __maxnreg__(SIZE > 256 ? 168 : 112)
    attend_decode(const float* qkv, OPTIONAL half* new_keys, OPTIONAL half* new_values, int cache_pages, int kv_heads,
                  EARLY const int* positions, EARLY const int* tables, int table_width,
                  OPTIONAL EARLY const float* frequencies, float magnitude, float scale, float growth, int period,
                  OPTIONAL const float* q_norm, float q_epsilon, OPTIONAL const float* k_norm, float k_epsilon,
                  float v_epsilon, EARLY const half* keys, EARLY const half* values, int window,
                  OPTIONAL const float* sinks, float* out, float* scratch) {
    extern __shared__ __align__(128) uint8_t memory[];   // [WARPS][keys, values], and at the end their records
    SHARED __align__(16) half fresh[TEAM + 2][ROOM + 8]; // the queries, the key and the value

    SHARED bool last_block;
    release_next_kernel();
    int lane = lane_index(), warp = warp_index(), split = blockIdx.y, slice = blockIdx.x % SLICES * SLICE;
    int kv_head = blockIdx.x / SLICES / TEAMS, member = blockIdx.x / SLICES % TEAMS * TEAM;
    int first_head = kv_head * GROUP + member, team = min(TEAM, GROUP - member);
    int position = position_within(__ldcg(positions + blockIdx.z), table_width);
    int oldest = window ? max(position - window + 1, 0) : 0;
    int end = (position + CHUNK) / CHUNK, chunks = end - oldest / CHUNK;
    int splits = chunks <= ALONE ? 1 : min(gridDim.y, ceil_div(chunks, WARPS)), stride = splits * WARPS;
    if (split >= splits) return;

    const int first_chunk = oldest / CHUNK + split * WARPS + warp;
    int chunk, page, next_page;
    auto page_of = [&](int chunk) {
        return chunk < end ? __ldcg(tables + (int64_t)blockIdx.z * table_width + chunk / (PAGE / CHUNK)) : 0;
    };
    auto slot_of = [&](int page, int at) {
        return cache_offset(nearest_page(page, cache_pages), kv_head, kv_heads, at);
    };
    auto offset_of = [&](int page, int chunk) { return slot_of(page, chunk * CHUNK); };
    const int first_page = page_of(first_chunk), second_page = page_of(first_chunk + stride);
    uint8_t *my_keys = memory + warp * WARP_BYTES, *my_values = my_keys + KEY_BYTES;
    values += slice;
    const int cached = KV_WRITES ? position : position + 1;
    auto fetch_keys = [&](int page, int chunk) {
        __syncwarp();
        if (chunk < end) copy_rows<CHUNK, 32>(my_keys, keys + offset_of(page, chunk), cached - chunk * CHUNK);
    };
    auto fetch_values = [&](int page, int chunk) {
        __syncwarp();
        if (chunk < end)
            copy_rows<CHUNK, 32, SLICE>(my_values, values + offset_of(page, chunk), cached - chunk * CHUNK);
    };
    // The copy has zeros from the new token on, so that goes in here, and into the cache.
    auto receive = [&](uint8_t* to, half* cache, const half* latest, int width, bool keeps) {
        chunk + stride < end || to == my_keys ? await_rows<1>() : await_rows<0>();
        __syncwarp();
        UNROLL for (int first = 0; first < width / 8; first += 32) {
            int column = first + lane;
            if (!KV_WRITES || chunk != end - 1 || column >= width / 8) break;
            uint4 part = ((const uint4*)latest)[column];
            *(uint4*)(to + swizzled(position % CHUNK, column, CHUNK)) = part;
            if (keeps) ((uint4*)(cache + slot_of(page, position)))[column] = part;
        }
        __syncwarp();
    };

    constexpr int FRESH = TEAM + KV_WRITES, HEADS = ceil_div(FRESH, WARPS);
    auto norm_of = [&](int i) { return i < TEAM ? q_norm : i == TEAM ? k_norm : nullptr; };
    int unit = blockIdx.z * gridDim.x + blockIdx.x;
    float* parts = scratch + (int64_t)unit * (gridDim.y * TEAM * RECORD + 4) + 4;
    Arrivals arrivals{(uint64_t*)(parts - 4)};
    Row row(qkv, blockIdx.z, kv_heads);
    out += ((int64_t)blockIdx.z * kv_heads * GROUP + first_head) * SIZE + slice;
    if (const float* norm = norm_of(warp ? TEAM : 0); norm && warp < 2 && !lane) prefetch_l2(norm, SIZE * 4);
    if (SINKS && !threadIdx.x) prefetch_l2(sinks + first_head, 4);
    scale = query_scale(scale, growth, period, position);

    // Four elements of the result, from number i of the team's. What they need is fetched ahead of the merge.
    struct Ending {
        float4 gates;
        float sink;
    };
    auto gates_of = [&](int i) { return row.gates(first_head + i / KEPT) + slice + i % KEPT; };
    auto ending_of = [&](int i) {
        return Ending{GATED && position >= 0 ? *(const float4*)gates_of(i) : float4{},
                      SINKS ? sinks[first_head + i / KEPT] : 0};
    };
    auto deliver = [&](int i, Partial all, Ending ending) {
        float share = position < 0 ? 0 : __fdividef(1, with_sink(all.mass, all.top, ending.sink));
        *(float4*)(out + i / KEPT * SIZE + i % KEPT) = gated(all.sum * share, ending.gates);
    };

#pragma unroll 1
    for (bool real = !(DRY_RUN && splits == 1);; real = true) {
        chunk = first_chunk, page = first_page, next_page = second_page;
        fetch_keys(page, chunk), fetch_values(page, chunk);
        if (chunk + stride < end) {
            int64_t start = offset_of(next_page, chunk + stride) + lane * SIZE / 2;
            prefetch_l2(keys + start, SIZE), prefetch_l2(values - slice + start, SIZE);
        }

        Head turns = Head::turns(frequencies, position, magnitude), heads[HEADS] = {}, norms[HEADS] = {};
        if (real) await_previous_kernel();
        UNROLL for (int n = 0; n < HEADS; n++) {
            int i = n * WARPS + warp;
            const float* head = i < TEAM    ? row.query(first_head + min(i, team - 1))
                                : i == TEAM ? row.key(kv_head)
                                            : row.value(kv_head);
            if (real && i < FRESH) heads[n] = Head::read(head);
            if (real && norm_of(i)) norms[n] = Head::read(norm_of(i));
        }
        Ending first_ending =
            ONE_ROUND && real && 4 * threadIdx.x < team * KEPT ? ending_of(4 * threadIdx.x) : Ending{};
        uint64_t seen = splits > 1 && !threadIdx.x ? *(volatile uint64_t*)arrivals.word : 0;

        UNROLL for (int n = 0; n < HEADS; n++) {
            int i = n * WARPS + warp;
            if (norm_of(i)) heads[n].normalise(norms[n], i < TEAM ? q_epsilon : k_epsilon);
            if (i <= TEAM) heads[n].turn(turns, i < TEAM ? scale : 1);
            if (V_NORM && i == TEAM + 1) heads[n].normalise(v_epsilon);
            if (i < FRESH) heads[n].write<ROOM>(fresh[i]);
        }
        if (splits > 1 && !threadIdx.x) arrivals.open(seen);
        __syncthreads();

        float sums[SLICE / 16][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
        for (; chunk < end; chunk += stride) {
            float scores[4] = {};
            receive(my_keys, new_keys, fresh[TEAM], SIZE, real && !member && !slice);
            score(scores, my_keys, fresh[min(lane % 8, TEAM - 1)]);
            fetch_keys(next_page, chunk + stride);
            int later_page = page_of(chunk + 2 * stride);
            UNROLL for (int i = 0; i < 4; i++) {
                int token = chunk * CHUNK + lane / 4 + i / 2 * 8;
                if (token < oldest || token > position) scores[i] = -INFINITY;
            }
            UNROLL for (int c = 0; c < 2; c++) {
                float best = fmaxf(top[c], warp_max<32, 4>(fmaxf(scores[c], scores[c + 2]))),
                      decay = exp2_fast(top[c] - best);
                scores[c] = exp2_fast(scores[c] - best), scores[c + 2] = exp2_fast(scores[c + 2] - best);
                top[c] = best, mass[c] = mass[c] * decay + scores[c] + scores[c + 2];
                UNROLL for (int n = 0; n < SLICE / 16; n++) sums[n][c] *= decay, sums[n][c + 2] *= decay;
            }
            receive(my_values, new_values + slice, fresh[TEAM + 1] + slice, KEPT, real && !member);
            mix(sums, my_values, scores);
            fetch_values(next_page, chunk + stride);
            page = next_page, next_page = later_page;
            if (!real) break;
        }
        if (!real) await_rows<0>();
        __syncwarp();
        UNROLL for (int c = 0; c < 2; c++) {
            float total = warp_sum<32, 4>(mass[c]);
            if (lane % 4 * 2 + c >= TEAM) continue;
            float* record = (float*)my_keys + (lane % 4 * 2 + c) * RECORD;
            UNROLL for (int n = 0; n < SLICE / 8; n++) record[8 * n + lane / 4] = sums[n / 2][n % 2 * 2 + c];
            if (lane < 4) *(float2*)(record + SLICE) = {top[c], total};
        }
        __syncthreads();

        for (int i = 4 * threadIdx.x; i < team * KEPT; i += 4 * WARPS * 32) {
            Ending ending = ONE_ROUND ? first_ending : real && splits == 1 ? ending_of(i) : Ending{};
            Partial all = merge<SLICE, ceil_div(WARPS, 2)>((float*)memory + i / KEPT * RECORD, WARP_BYTES / 4, i % KEPT,
                                                           min(WARPS, chunks));
            float* record = parts + (split * TEAM + i / KEPT) * RECORD;
            // So that the dry run goes through the merge as well.
            asm volatile("" : "+f"(all.sum.x), "+f"(all.sum.y), "+f"(all.sum.z), "+f"(all.sum.w), "+f"(all.mass));
            if (!real) continue;
            if (splits == 1)
                deliver(i, all, ending);
            else
                *(float4*)(record + i % KEPT) = all.sum, *(float2*)(record + SLICE) = {all.top, all.mass};
        }
        if (real) break;
        __syncthreads();
    }
    if (splits == 1) return;
    __syncthreads();
    if (!threadIdx.x) last_block = arrivals.arrive_last(splits);
    __syncthreads();
    for (int i = 4 * threadIdx.x; i < team * KEPT && last_block; i += 4 * WARPS * 32) {
        Ending ending = ending_of(i);
        deliver(i, merge<SLICE, 8>(parts + i / KEPT * RECORD, TEAM * RECORD, i % KEPT, splits), ending);
    }
}
