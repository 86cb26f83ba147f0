// The two small kernels around attend_prefill.cu: `place` comes before it, and `join` after one that split its keys.
// clang-format off
// targets: sm_75+
// variants: SIZE=128 GROUP=4 TURNED=64 INTERLEAVED=0 KV_PARTS=2 GATED=1 SINKS=1 V_NORM=1 TEMPERATURE=1 CACHED=half,int8_t
// clang-format on
#include "extras.cuh"
#include "int8_cache.cuh"
#include "partials.cuh"

// A warp finds a token's sequence, which is the one before the first that starts after it. -1 if it is in none.
DEVICE int sequence_of(int token, const int* starts, int sequences) {
    for (int first = 0; first <= sequences; first += 32)
        if (uint later = __ballot_sync(ALL_LANES, __ldcg(starts + min(first + lane_index(), sequences)) > token))
            return first + __ffs(later) - 2;
    return -1;
}

// Fills the cache, rounds the queries, and zeroes the results of padding.
// The grid is [tokens, any number that share a token's heads], and a warp takes a few heads at a time.
KERNEL void __launch_bounds__(256, SIZE > 128 ? 2 : 6)
    place(const float* qkv, OPTIONAL CACHED* keys, OPTIONAL CACHED* values, OPTIONAL float* scales, int cache_pages,
          int kv_heads, EARLY const int* positions, EARLY const int* tables, int table_width,
          OPTIONAL EARLY const float* frequencies, float magnitude, float scale, float growth, int period,
          OPTIONAL const float* q_norm, float q_epsilon, OPTIONAL const float* k_norm, float k_epsilon, float v_epsilon,
          EARLY const int* starts, int sequences, half* queries, float* out) {
    release_next_kernel();
    int token = blockIdx.x, position = position_within(__ldcg(positions + token), table_width);
    int sequence = sequence_of(token, starts, sequences), heads = kv_heads * GROUP, all = heads + KV_WRITES * kv_heads;
    if (position < 0 || sequence < 0) {
        await_previous_kernel();
        for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < heads * SIZE; i += gridDim.y * blockDim.x)
            out[(int64_t)token * heads * SIZE + i] = 0;
        return;
    }
    int page = nearest_page(__ldcg(tables + (int64_t)sequence * table_width + position / PAGE), cache_pages);
    if (const float* norm = threadIdx.x ? k_norm : q_norm; norm && threadIdx.x < 2) prefetch_l2(norm, SIZE * 4);
    Head turns = Head::turns(frequencies, position, magnitude);
    scale = query_scale(scale, growth, period, position);
    Row row(qkv, token, kv_heads);
    await_previous_kernel();

    constexpr int AT_ONCE = 3;
    int warps = blockDim.x / 32;
    for (int first = (blockIdx.y * warps + warp_index()) * AT_ONCE; first < all; first += gridDim.y * warps * AT_ONCE) {
        Head some[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int head = min(first + i, all - 1), kv = head - heads;
            some[i] = Head::read(kv < 0 ? row.query(head) : kv < kv_heads ? row.key(kv) : row.value(kv - kv_heads));
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int head = first + i;
            if (head >= all) break;
            bool query = head < heads, value = head >= heads + kv_heads;
            if (const float* norm = query ? q_norm : value ? nullptr : k_norm)
                some[i].normalise(Head::read(norm), query ? q_epsilon : k_epsilon);
            if (V_NORM && value) some[i].normalise(v_epsilon);
            if (!value) some[i].turn(turns, query ? scale : 1);
            int64_t slot = cache_slot(page, head - heads - value * kv_heads, kv_heads, position);
            half* rounded = queries + ((int64_t)token * heads + head) * SIZE;
            CACHED* cached = (value ? values : keys) + slot * SIZE;
#if INT8
            SHARED float scratch[8][ROOM];
            OrderedHead ordered(some[i], scratch[warp_index()]);
            if (!value) ordered.hadamard();
            if (query)
                ordered.write(rounded);
            else if (float step = ordered.quantize(cached); !lane_index())
                scales[2 * slot + value] = step;
#else
            some[i].write(query ? rounded : cached);
#endif
        }
    }
}

// Merges each query's records, which start with that of its earliest step of `keys`. The grid is [tokens, heads], and
// a thread has four elements.
KERNEL void join(const float* parts, int splits, int keys, const float* qkv, EARLY const int* positions,
                 int table_width, EARLY const int* starts, int sequences, int window, OPTIONAL const float* sinks,
                 float* out) {
    release_next_kernel();
    int token = blockIdx.x, head = blockIdx.y, element = 4 * threadIdx.x;
    int position = position_within(__ldcg(positions + token), table_width);
    bool padding = sequence_of(token, starts, sequences) < 0 || position < 0;
    int steps = position / keys + 1 - (window ? max(position - window + 1, 0) : 0) / keys;
    if (SINKS && !threadIdx.x) prefetch_l2(sinks + head, 4);
    await_previous_kernel();
    if (padding || element >= SIZE) return;

    constexpr int RECORD = record_floats(SIZE);
    int64_t query = (int64_t)token * gridDim.y + head;
    float4 gates = GATED ? *(const float4*)(Row(qkv, token, gridDim.y / GROUP).gates(head) + element) : float4{};
    float sink = SINKS ? sinks[head] : 0;
    Partial all = merge<SIZE, 16>(parts + query * splits * RECORD, RECORD, element, min(steps, splits));
    *(float4*)(out + query * SIZE + element) = gated(all.sum * (1 / with_sink(all.mass, all.top, sink)), gates);
}
