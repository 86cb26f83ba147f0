// All of attention in one launch, for the next token of each sequence, or for a pass of at most TOKENS in all, as when
// a draft is verified. The grid is [KV heads * teams * slices, splits, sequences]. A team is TEAM of the GROUP query
// heads that share a KV head (GQA), for each of the sequence's tokens. A block mixes one SLICE of the values' elements.
//
// Each warp takes a CHUNK of cached tokens at a time through its own shared memory. A block merges its warps. A long
// sequence is split over several blocks, and the last to finish merges those.
// clang-format off
// targets: sm_75+
// variants: SIZE=128 SLICE=64 GROUP=4 TEAM=2 TOKENS=1,4 TURNED=64 INTERLEAVED=0 KV_PARTS=2 GATED=1 SINKS=1 V_NORM=1 TEMPERATURE=1 WARPS=8 ASYNC=1 DRY_RUN=1 CACHED=half,int8_t
// clang-format on
#include "chunks.cuh"
#include "extras.cuh"

constexpr int TEAMS = ceil_div(GROUP, TEAM), COLUMNS = TEAM * TOKENS;
constexpr int SLICES = ROOM / SLICE;
constexpr int EACH = 16 / sizeof(CACHED); // of a piece that is copied
constexpr int KEY_BYTES = ceil_div(ROOM, 8 * EACH) * PANEL_BYTES;
constexpr int WARP_BYTES = KEY_BYTES + ceil_div(SLICE, 8 * EACH) * PANEL_BYTES, RECORD = record_floats(SLICE);
constexpr int ALONE = 2 * WARPS;                             // so many chunks take less time than merging blocks
constexpr int KEPT = SIZE < SLICE ? SIZE : SLICE;            // of a slice's elements
constexpr bool ONE_ROUND = COLUMNS * KEPT <= 4 * WARPS * 32; // whether each thread delivers at most once
// So few that the block fits beside the product before it.
constexpr int REGISTERS = SIZE > 256 ? 168 : 112;
static_assert(8 % TOKENS == 0 && WARPS % TOKENS == 0, "each column and each warp keeps to one token");

// The tokens that a sequence's blocks give results for. Those in no sequence go with the first or the last, as padding.
struct Tokens {
    int first, count;
    int position; // of token lane % TOKENS; -1 for padding, and past the count
    int earliest, latest;

    METHOD Tokens(const int* positions, int table_width, const int* starts, int tokens) {
        int sequence = blockIdx.z, lane = lane_index();
        if (TOKENS == 1) {
            first = sequence, count = 1;
            earliest = latest = position = position_within(__ldcg(positions + sequence), table_width);
            return;
        }
        int start = min(max(__ldcg(starts + min(lane, gridDim.z)), 0), tokens);
        int of_lane = position_within(__ldcg(positions + min(lane, tokens - 1)), table_width);
        int begin = warp_greatest(lane <= sequence ? start : 0), end = warp_greatest(lane <= sequence + 1 ? start : 0);
        first = sequence ? begin : 0, count = (sequence + 1 < gridDim.z ? end : tokens) - first;
        int token = first + lane % TOKENS;
        position = __shfl_sync(ALL_LANES, of_lane, token);
        if (token < begin || token >= end) position = -1;
        latest = warp_greatest(position), earliest = warp_least(position < 0 ? latest : position);
    }

    METHOD int position_of(int token) const { return TOKENS == 1 ? position : __shfl_sync(ALL_LANES, position, token); }
    // A bit for each token whose position passes the test.
    template <class Test> METHOD uint where(Test test) const {
        return TOKENS == 1 ? test(position) : __ballot_sync(ALL_LANES, test(position)) & (1 << TOKENS) - 1;
    }
};

// Which of a sequence's chunks a warp takes: from `first` until `end`, `stride` apart.
struct Share {
    int first, end, stride;
    int splits, warps; // that have records to merge

    METHOD Share(int oldest, int latest) : end((latest + CHUNK) / CHUNK) {
        int begin = oldest / CHUNK, mine = blockIdx.y * WARPS + warp_index();
        if (TOKENS == 1) {
            splits = end - begin <= ALONE ? 1 : min(gridDim.y, ceil_div(end - begin, WARPS));
            stride = splits * WARPS, first = begin + mine, warps = min(WARPS, end - begin);
        } else { // by a chunk's own number, so that a token's result does not depend on the others
            splits = min(gridDim.y, max(ceil_div(end, WARPS), 1));
            stride = gridDim.y * WARPS, first = begin + (mine + stride - begin % stride) % stride, warps = WARPS;
        }
    }
};

// A short sequence takes about as long as fetching the instructions, so with DRY_RUN a dry run does that beforehand.
// It writes the cache through the `new_` pointers, so that a layer which only reads it counts as no writer.
KERNEL void __maxnreg__(REGISTERS)
    attend_decode(const float* qkv, OPTIONAL CACHED* new_keys, OPTIONAL CACHED* new_values, OPTIONAL float* new_scales,
                  int cache_pages, int kv_heads, EARLY const int* positions, EARLY const int* tables, int table_width,
                  OPTIONAL EARLY const float* frequencies, float magnitude, float scale, float growth, int period,
                  OPTIONAL const float* q_norm, float q_epsilon, OPTIONAL const float* k_norm, float k_epsilon,
                  float v_epsilon, EARLY const CACHED* keys, EARLY const CACHED* values,
                  OPTIONAL EARLY const float* scales, OPTIONAL EARLY const int* starts, int all_tokens, int window,
                  OPTIONAL const float* sinks, float* out, float* scratch) {
    extern __shared__ __align__(128) uint8_t memory[]; // [WARPS][keys, values], and at the end their records
    SHARED __align__(16) half fresh[TEAM + 2][TOKENS][QUERY_PITCH]; // the queries, the key and the value
    SHARED float2 fresh_scales[TOKENS];                             // if the key and the value are codes
    SHARED bool last_block;
    release_next_kernel();
    int lane = lane_index(), warp = warp_index(), split = blockIdx.y, slice = blockIdx.x % SLICES * SLICE;
    int kv_head = blockIdx.x / SLICES / TEAMS, member = blockIdx.x / SLICES % TEAMS * TEAM;
    int first_head = kv_head * GROUP + member, team = min(TEAM, GROUP - member);
    const Tokens tokens(positions, table_width, starts, all_tokens);
    auto oldest_seen = [&](int position) { return window ? max(position - window + 1, 0) : 0; };
    const Share share(oldest_seen(tokens.earliest), tokens.latest);
    const int end = share.end, stride = share.stride, splits = share.splits;
    if (split >= splits || !tokens.count) return;

    int chunk, page, next_page;
    auto page_of = [&](int chunk) {
        return chunk < end ? __ldcg(tables + (int64_t)blockIdx.z * table_width + chunk / (PAGE / CHUNK)) : 0;
    };
    auto slot_of = [&](int page, int at) { return cache_slot(nearest_page(page, cache_pages), kv_head, kv_heads, at); };
    auto offset_of = [&](int page, int chunk) { return slot_of(page, chunk * CHUNK) * SIZE; };
    const int first_page = page_of(share.first), second_page = page_of(share.first + stride);
    uint8_t *my_keys = memory + warp * WARP_BYTES, *my_values = my_keys + KEY_BYTES;
    values += slice;
    const int cached = KV_WRITES ? tokens.latest : tokens.latest + 1;
    auto fetch_keys = [&](int page, int chunk) {
        __syncwarp();
        if (chunk < end) copy_rows<CHUNK, 32>(my_keys, keys + offset_of(page, chunk), cached - chunk * CHUNK);
    };
    auto fetch_values = [&](int page, int chunk) {
        __syncwarp();
        if (chunk < end)
            copy_rows<CHUNK, 32, SLICE>(my_values, values + offset_of(page, chunk), cached - chunk * CHUNK);
    };
    auto fetch_scales = [&](int page, int chunk) {
        int position = chunk * CHUNK + lane;
        return INT8 && position < cached ? __ldcg((const float2*)scales + slot_of(page, position)) : float2{};
    };
    // The copy lacks the new tokens, so those go in here, and into the cache.
    float2 my_scales, next_scales;
    auto receive = [&](uint8_t* to, CACHED* cache, const CACHED* heads, int width, bool keeps) {
        chunk + stride < end || to == my_keys ? await_rows<1>() : await_rows<0>();
        __syncwarp();
        uint within = tokens.where([&](int position) { return KV_WRITES && (uint)position / CHUNK == chunk; });
        UNROLL for (int token = 0; token < TOKENS && within; token++) {
            int position = tokens.position_of(token);
            if (INT8 && to == my_keys && within >> token & 1 && lane == position % CHUNK) {
                my_scales = fresh_scales[token];
                if (keeps) ((float2*)new_scales)[slot_of(page, position)] = my_scales;
            }
            UNROLL for (int first = 0; first < width / EACH; first += 32) {
                int column = first + lane;
                if (!(within >> token & 1) || column >= width / EACH) break;
                uint4 part = ((const uint4*)heads)[token * (QUERY_PITCH / 8) + column];
                *(uint4*)(to + swizzled(position % CHUNK, column, CHUNK)) = part;
                if (keeps) ((uint4*)(cache + slot_of(page, position) * SIZE))[column] = part;
            }
        }
        __syncwarp();
    };

    // A warp prepares some heads of one token: the team's queries, then the key, then the value.
    constexpr int FRESH = TEAM + KV_WRITES, HELPERS = WARPS / TOKENS, HEADS = ceil_div(FRESH, HELPERS);
    int my_token = (uint)warp % TOKENS, helper = (uint)warp / TOKENS, my_position = tokens.position_of(my_token);
    Row row(qkv, tokens.first + min(my_token, tokens.count - 1), kv_heads);
    int offsets[HEADS]; // within the row; `uniform` keeps the sums ahead of the wait
    UNROLL for (int n = 0; n < HEADS; n++) {
        int i = n * HELPERS + helper, query = first_head + min(i, team - 1);
        offsets[n] = uniform((i < TEAM    ? row.query(query)
                              : i == TEAM ? row.key(kv_head)
                                          : row.value(kv_head)) -
                             row.start);
    }
    auto norm_of = [&](int i) { return i < TEAM ? q_norm : i == TEAM ? k_norm : nullptr; };
    if (const float* norm = norm_of(warp ? TEAM : 0); norm && warp < 2 && !lane) prefetch_l2(norm, SIZE * 4);
    if (SINKS && !threadIdx.x) prefetch_l2(sinks + first_head, 4);
    scale = query_scale(scale, growth, period, my_position);
    int newest[2], oldest[2];
    UNROLL for (int c = 0; c < 2; c++) newest[c] = tokens.position_of(lane % 4 * 2 + c),
                                       oldest[c] = oldest_seen(newest[c]);

    int unit = blockIdx.z * gridDim.x + blockIdx.x;
    float* parts = scratch + (int64_t)unit * (gridDim.y * COLUMNS * RECORD + 4) + 4;
    Arrivals arrivals{(uint64_t*)(parts - 4)};
    out += ((int64_t)tokens.first * kv_heads * GROUP + first_head) * SIZE + slice;

    // A thread delivers four elements at a time, from number i of the team's. What they need is fetched ahead.
    struct Ending {
        float4 gates;
        float sink;
    };
    const int elements = team * TOKENS * KEPT;
    const uint real_tokens = tokens.where([](int position) { return position >= 0; });
    auto ending_of = [&](uint i) {
        int head = first_head + i / KEPT / TOKENS, token = i / KEPT % TOKENS;
        const float* gates = Row(qkv, tokens.first + token, kv_heads).gates(head) + slice + i % KEPT;
        return Ending{GATED && real_tokens >> token & 1 ? *(const float4*)gates : float4{}, SINKS ? sinks[head] : 0};
    };
    auto deliver = [&](uint i, Partial all, Ending ending) {
        int head = i / KEPT / TOKENS, token = i / KEPT % TOKENS;
        float part = real_tokens >> token & 1 ? __fdividef(1, with_sink(all.mass, all.top, ending.sink)) : 0;
        float4 result = gated(all.sum * part, ending.gates);
        if (token < tokens.count) *(float4*)(out + (token * kv_heads * GROUP + head) * SIZE + i % KEPT) = result;
    };

#pragma unroll 1
    for (bool real = !(DRY_RUN && splits == 1);; real = true) {
        chunk = share.first, page = first_page, next_page = second_page;
        fetch_keys(page, chunk), fetch_values(page, chunk), next_scales = fetch_scales(page, chunk);
        if (chunk + stride < end) {
            int64_t start = offset_of(next_page, chunk + stride) + lane * (CHUNK * SIZE / 32);
            prefetch_l2(keys + start, SIZE), prefetch_l2(values - slice + start, SIZE);
        }

        Head turns = Head::turns(frequencies, my_position, magnitude), heads[HEADS] = {}, norms[HEADS] = {};
        if (real) await_previous_kernel();
        UNROLL for (int n = 0; n < HEADS; n++) {
            int i = n * HELPERS + helper;
            if (real && i < FRESH) heads[n] = Head::read(row.start + offsets[n]);
            bool as_first = n && (n + 1) * HELPERS <= TEAM; // both are queries
            if (as_first) norms[n] = norms[0];
            if (!as_first && real && norm_of(i)) norms[n] = Head::read(norm_of(i));
        }
        Ending first_ending = ONE_ROUND && real && 4 * threadIdx.x < elements ? ending_of(4 * threadIdx.x) : Ending{};
        uint64_t seen = splits > 1 && !threadIdx.x ? *(volatile uint64_t*)arrivals.word : 0;

        UNROLL for (int n = 0; n < HEADS; n++) {
            int i = n * HELPERS + helper;
            if (norm_of(i)) heads[n].normalise(norms[n], i < TEAM ? q_epsilon : k_epsilon);
            if (i <= TEAM) heads[n].turn(turns, i < TEAM ? scale : 1);
            if (V_NORM && i == TEAM + 1) heads[n].normalise(v_epsilon);
#if INT8
            if (i >= FRESH) continue;
            SHARED float reordering[WARPS][ROOM];
            OrderedHead ordered(heads[n], reordering[warp]);
            if (i <= TEAM) ordered.hadamard();
            if (i < TEAM)
                ordered.write<ROOM>(fresh[i][my_token]);
            else if (float step = ordered.quantize((int8_t*)fresh[i][my_token]); !lane)
                (i == TEAM ? fresh_scales[my_token].x : fresh_scales[my_token].y) = step;
#else
            if (i < FRESH) heads[n].write<ROOM>(fresh[i][my_token]);
#endif
        }
        if (splits > 1 && !threadIdx.x) arrivals.open(seen);
        __syncthreads();

        Columns<COLUMNS> columns;
        for (; chunk < end; chunk += stride) {
            my_scales = next_scales;
            receive(my_keys, new_keys, (CACHED*)fresh[TEAM][0], SIZE, real && !member && !slice);
            columns.score(my_keys, fresh[0][0], my_scales.x);
            fetch_keys(next_page, chunk + stride), next_scales = fetch_scales(next_page, chunk + stride);
            int later_page = page_of(chunk + 2 * stride);
            columns.weigh(chunk, oldest, newest);
            receive(my_values, new_values + slice, (CACHED*)fresh[TEAM + 1][0] + slice, KEPT, real && !member);
            columns.mix(my_values, my_scales.y);
            fetch_values(next_page, chunk + stride);
            page = next_page, next_page = later_page;
            if (!real) break;
        }
        if (!real) await_rows<0>();
        __syncwarp();
        columns.write_records((float*)my_keys);
        __syncthreads();

        for (int i = 4 * threadIdx.x; i < elements; i += 4 * WARPS * 32) {
            Ending ending = ONE_ROUND ? first_ending : real && splits == 1 ? ending_of(i) : Ending{};
            Partial all = merge<SLICE, ceil_div(WARPS, 2)>((float*)memory + i / KEPT * RECORD, WARP_BYTES / 4, i % KEPT,
                                                           share.warps);
            float* record = parts + (split * COLUMNS + i / KEPT) * RECORD;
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
    for (int i = 4 * threadIdx.x; i < elements && last_block; i += 4 * WARPS * 32) {
        Ending ending = ending_of(i);
        deliver(i, merge<SLICE, 8>(parts + i / KEPT * RECORD, COLUMNS * RECORD, i % KEPT, splits), ending);
    }
}
