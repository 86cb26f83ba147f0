// Attention for the next token of each sequence. The grid is [KV heads * teams, splits, sequences], where a team is up
// to eight of the GROUP query heads that share a KV head.
//
// Each warp takes 16 cached tokens at a time straight into registers, as the rows of mma, with the queries as its
// columns. A block merges its warps. A long sequence is split over several blocks, and the last to finish merges those.
// Positions and tables are read before the wait, so a kernel that writes them must not release the next one early.
// targets: sm_75+
// variants: SIZE=128 GROUP=4 WARPS=8
#include "heads.cuh"

constexpr int CHUNK = 16, TEAM = GROUP < 8 ? GROUP : 8, TEAMS = ceil_div(GROUP, TEAM);
constexpr int RECORD = SIZE + 4; // a head's weighted sum of values, then its largest score and its sum of weights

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

struct Partial {
    float4 sum;
    float top, mass;
};

// Four elements of one head, from `count` records that lie TEAM apart.
template <int AT_ONCE> DEVICE Partial merge(const float* records, int element, int count) {
    Partial all{{}, NO_SCORE, 0};
    for (int first = 0; first < count; first += AT_ONCE) {
        float4 sums[AT_ONCE];
        float2 marks[AT_ONCE];
        float top = all.top;
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float* record = records + min(first + i, count - 1) * TEAM * RECORD;
            sums[i] = *(const float4*)(record + element), marks[i] = *(const float2*)(record + SIZE);
            top = fmaxf(top, marks[i].x);
        }
        float decay = exp2_fast(all.top - top);
        all = {all.sum * decay, top, all.mass * decay};
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            float weight = first + i < count ? exp2_fast(marks[i].x - top) : 0;
            all.sum = all.sum + sums[i] * weight, all.mass += marks[i].y * weight;
        }
    }
    return all;
}

DEVICE uint transposed(uint pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// A warp's keys and values. With g = lane / 4 and t = lane % 4, a lane has a quarter of keys g and g + 8, and an eighth
// of values 2t, 2t + 1, 2t + 8 and 2t + 9.
struct Chunk {
    uint4 keys[2][SIZE / 32], values[4][SIZE / 64];

    static METHOD int key_row(int i) { return lane_index() / 4 + 8 * i; }
    static METHOD int value_row(int i) { return lane_index() % 4 * 2 + i % 2 + i / 2 * 8; }

    // Only the rows from `first_row` on; they lie `stride` apart.
    METHOD void read_keys(const half* from, int stride = SIZE, int first_row = 0) {
        UNROLL for (int i = 0; i < 2; i++) {
            const uint4* row = (const uint4*)(from + key_row(i) * stride) + lane_index() % 4;
            if (key_row(i) >= first_row) UNROLL for (int j = 0; j < SIZE / 32; j++) keys[i][j] = row[4 * j];
        }
    }
    METHOD void read_values(const half* from, int stride = SIZE, int first_row = 0) {
        UNROLL for (int i = 0; i < 4; i++) {
            const uint4* row = (const uint4*)(from + value_row(i) * stride) + lane_index() / 4;
            if (value_row(i) >= first_row) UNROLL for (int j = 0; j < SIZE / 64; j++) values[i][j] = row[8 * j];
        }
    }

    METHOD void score(float (&scores)[4], const half* query) const {
        float more[4] = {};
        UNROLL for (int j = 0; j < SIZE / 32; j++) {
            uint4 q = ((const uint4*)query)[4 * j + lane_index() % 4], upper = keys[0][j], lower = keys[1][j];
            uint a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
            mma(scores, a, q.x, q.y), mma(more, a + 4, q.z, q.w);
        }
        UNROLL for (int i = 0; i < 4; i++) scores[i] += more[i];
    }

    // sums[4m + w][2h + c] is element 64m + 8g + 2w + h of head 2t + c.
    METHOD void mix(float (&sums)[SIZE / 16][4], const float (&weights)[4]) const {
        uint b0 = transposed(pair_of(weights[0], weights[1])), b1 = transposed(pair_of(weights[2], weights[3]));
        UNROLL for (int n = 0; n < SIZE / 16; n++) {
            uint a[4];
            UNROLL for (int i = 0; i < 4; i++) a[i] = __byte_perm(
                (&values[i & 2][n / 4].x)[n % 4], (&values[i | 1][n / 4].x)[n % 4], i % 2 ? 0x7632 : 0x5410);
            mma(sums[n], a, b0, b1);
        }
    }
};

// `alone` is the most chunks that one block takes by itself. Each warp brings `ahead` chunks into the L2 cache early.
KERNEL void __maxnreg__(896 / WARPS)
    attend_token(const float* qkv, half* keys, half* values, int kv_heads, const int* positions, const int* tables,
                 int table_width, const float* frequencies, int interleaved, float magnitude, float scale,
                 OPTIONAL const float* q_norm, float q_epsilon, OPTIONAL const float* k_norm, float k_epsilon,
                 int window, float* out, float* scratch, int alone, int ahead) {
    SHARED half fresh[TEAM + 2][SIZE + 32]; // the queries, the key and the value
    SHARED float records[WARPS][TEAM][RECORD];
    SHARED bool last_block;
    release_next_kernel();
    int lane = lane_index(), warp = warp_index(), kv_head = blockIdx.x / TEAMS, split = blockIdx.y;
    int first_head = kv_head * GROUP + blockIdx.x % TEAMS * TEAM, team = min(TEAM, GROUP - blockIdx.x % TEAMS * TEAM);
    int position = __ldcg(positions + blockIdx.z), oldest = window ? max(position - window + 1, 0) : 0;
    int end = (position + CHUNK) / CHUNK, chunks = end - oldest / CHUNK;
    int splits = chunks <= alone ? 1 : min(gridDim.y, ceil_div(chunks, WARPS)), stride = splits * WARPS;
    if (split >= splits) return;

    int chunk = oldest / CHUNK + split * WARPS + warp;
    auto page_of = [&](int chunk) {
        return chunk < end ? __ldcg(tables + (int64_t)blockIdx.z * table_width + chunk / (PAGE / CHUNK)) : 0;
    };
    auto offset_of = [&](int page, int chunk) { return cache_offset(page, kv_head, kv_heads, chunk * CHUNK); };
    // Lane i knows the page of the warp's chunk i turns from now.
    int pages = page_of(chunk + lane * stride), turn = 0;
    auto upcoming = [&](int turns) {
        return offset_of(__shfl_sync(ALL_LANES, pages, turn + turns), chunk + turns * stride);
    };
    auto prefetch = [&](int turns) {
        int64_t start = upcoming(turns) + lane * SIZE / 2;
        if (chunk + turns * stride < end) prefetch_l2(keys + start, SIZE), prefetch_l2(values + start, SIZE);
    };
    for (int turns = 0; turns < ahead && chunk + turns * stride < end; turns++) prefetch(turns);
    int64_t offset = upcoming(0);

    constexpr int HEADS = ceil_div(TEAM + 2, WARPS);
    Head turns = Head::turns(frequencies, position, magnitude), heads[HEADS], norms[HEADS];
    auto norm_of = [&](int i) { return i < TEAM ? q_norm : i == TEAM ? k_norm : nullptr; };
    int unit = blockIdx.z * gridDim.x + blockIdx.x;
    float* parts = scratch + (int64_t)unit * (gridDim.y * TEAM * RECORD + 4) + 4;
    Arrivals arrivals{(uint64_t*)(parts - 4)};
    qkv += (int64_t)blockIdx.z * kv_heads * (GROUP + 2) * SIZE;
    out += ((int64_t)blockIdx.z * kv_heads * GROUP + first_head) * SIZE;
    if (const float* norm = norm_of(warp ? TEAM : 0); norm && warp < 2 && !lane) prefetch_l2(norm, SIZE * 4);

    await_previous_kernel();
    UNROLL for (int n = 0; n < HEADS; n++) {
        int i = n * WARPS + warp;
        int head = i < TEAM ? first_head + min(i, team - 1) : kv_heads * (GROUP + i - TEAM) + kv_head;
        if (i < TEAM + 2) heads[n] = Head::read(qkv + head * SIZE, interleaved);
        if (norm_of(i)) norms[n] = Head::read(norm_of(i), interleaved);
    }
    uint64_t seen = splits > 1 && !threadIdx.x ? *(volatile uint64_t*)arrivals.word : 0;
    Chunk cached;
    if (chunk < end) cached.read_keys(keys + offset), cached.read_values(values + offset);
    UNROLL for (int n = 0; n < HEADS; n++) {
        int i = n * WARPS + warp;
        if (norm_of(i)) heads[n].normalise(norms[n], i < TEAM ? q_epsilon : k_epsilon);
        if (i <= TEAM) heads[n].turn(turns, i < TEAM ? scale * LOG2_E : 1);
        if (i < TEAM + 2) heads[n].write(fresh[i], interleaved);
    }
    if (splits > 1 && !threadIdx.x) arrivals.open(seen);
    __syncthreads();

    float sums[SIZE / 16][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};
    for (; chunk < end; chunk += stride) {
        if (chunk == end - 1) { // The new token also stands in for the slots after it, which may hold NaN.
            int row = position % CHUNK;
            cached.read_keys(fresh[TEAM], 0, row), cached.read_values(fresh[TEAM + 1], 0, row);
            for (int i = lane; i < SIZE / 4 && blockIdx.x % TEAMS == 0; i += 32) {
                int which = i / (SIZE / 8), at = i % (SIZE / 8);
                ((uint4*)((which ? values : keys) + offset + row * SIZE))[at] = ((uint4*)fresh[TEAM + which])[at];
            }
        }
        float scores[4] = {};
        cached.score(scores, fresh[min(lane / 4, TEAM - 1)]);
        bool more = chunk + stride < end;
        offset = upcoming(1);
        if (more) cached.read_keys(keys + offset);
        UNROLL for (int i = 0; i < 4; i++) {
            int token = chunk * CHUNK + Chunk::key_row(i / 2);
            if (token < oldest || token > position) scores[i] = -INFINITY;
        }
        UNROLL for (int c = 0; c < 2; c++) {
            float best = fmaxf(top[c], warp_max<32, 4>(fmaxf(scores[c], scores[c + 2]))),
                  decay = exp2_fast(top[c] - best);
            scores[c] = exp2_fast(scores[c] - best), scores[c + 2] = exp2_fast(scores[c + 2] - best);
            top[c] = best, mass[c] = mass[c] * decay + scores[c] + scores[c + 2];
            UNROLL for (int n = 0; n < SIZE / 16; n++) sums[n][c] *= decay, sums[n][c + 2] *= decay;
        }
        cached.mix(sums, scores);
        if (more) cached.read_values(values + offset);
        if (ahead && chunk + ahead * stride < end) prefetch(ahead);
        if (++turn == 16) pages = page_of(chunk + (1 + lane) * stride), turn = 0;
    }
    UNROLL for (int c = 0; c < 2; c++) {
        float total = warp_sum<32, 4>(mass[c]);
        if (lane % 4 * 2 + c >= TEAM) continue;
        float* record = records[warp][lane % 4 * 2 + c];
        UNROLL for (int n = 0; n < SIZE / 16; n += 2) * (float4*)(record + n / 4 * 64 + lane / 4 * 8 + n % 4 * 2) = {
            sums[n][c], sums[n][c + 2], sums[n + 1][c], sums[n + 1][c + 2]};
        if (lane < 4) *(float2*)(record + SIZE) = {top[c], total};
    }
    __syncthreads();

    auto deliver = [&](int i, Partial all) {
        *(float4*)(out + i) = all.sum * (position < 0 ? 0 : __fdividef(1, all.mass));
    };
    for (int i = 4 * threadIdx.x; i < team * SIZE; i += 4 * WARPS * 32) {
        Partial all = merge<WARPS>(records[0][i / SIZE], i % SIZE, WARPS);
        float* record = parts + (split * TEAM + i / SIZE) * RECORD;
        if (splits == 1)
            deliver(i, all);
        else
            *(float4*)(record + i % SIZE) = all.sum, *(float2*)(record + SIZE) = {all.top, all.mass};
    }
    if (splits == 1) return;
    __syncthreads();
    if (!threadIdx.x) last_block = arrivals.arrive_last(splits);
    __syncthreads();
    for (int i = 4 * threadIdx.x; i < team * SIZE && last_block; i += 4 * WARPS * 32)
        deliver(i, merge<16>(parts + i / SIZE * RECORD, i % SIZE, splits));
}
