// Paged attention, but for the kernel that a GPU attends with. Queries are [tokens, heads, size].
#include "attention.cuh"
#include "rope.cuh"

#define MAX_VECS 32

// Norms and turns each head, by `group` threads: queries go to `queries`, scaled, and keys and values to the cache.
// A row of qkv has a query head every `spacing` heads, and then `kv_parts` times the KV heads. Rope turns `turned`
// pairs.
KERNEL void place_heads(GLOBAL const float* qkv, GLOBAL half* keys, GLOBAL half* values, int cache_pages,
                        GLOBAL const int* positions, GLOBAL const int* tables, int sequences, int pages,
                        OPTIONAL GLOBAL const int* starts, int tokens, int heads, int kv_heads, int size, int spacing,
                        int kv_parts, OPTIONAL GLOBAL const float* frequencies, int turned, int interleaved,
                        float magnitude, float scale, float growth, int period, OPTIONAL GLOBAL const float* q_norm,
                        float q_epsilon, OPTIONAL GLOBAL const float* k_norm, float k_epsilon, int v_norm,
                        float v_epsilon, GLOBAL float* queries, int group) {
    SHARED float scratch[256];
    int64_t index = thread_index() / group;
    int placed = kv_parts ? heads + 2 * kv_heads : heads;
    int token = index / placed, head = index % placed, lane = threadIdx.x % group;
    Place place = place_of(min(token, tokens - 1), cache_pages, positions, tables, sequences, pages, starts);
    int position = token < tokens ? place.position : -1, is_query = head < heads, is_value = head >= heads + kv_heads;
    int column = is_query ? head * spacing : heads * spacing + (head - heads) % (kv_parts * kv_heads);
    GLOBAL const float* x = qkv + ((int64_t)token * (heads * spacing + kv_parts * kv_heads) + column) * size;
    GLOBAL const float* norm = is_query ? q_norm : k_norm;

    float squares = 0;
    if (q_norm || k_norm || v_norm) {
        for (int i = lane; position >= 0 && i < size; i += group) squares += x[i] * x[i];
        squares = group_sum(squares, group, scratch);
    }
    if (position < 0) return;
    int64_t slot = ((int64_t)token * heads + head) * size;
    if (!is_query) slot = slot_of(place, position, (head - heads) % kv_heads, kv_heads, size);
    if (is_value) {
        float rms = v_norm ? rsqrtf(squares / size + v_epsilon) : 1;
        for (int i = lane; i < size; i += group) store(values, slot + i, x[i] * rms);
        return;
    }

    float gain = norm ? rsqrtf(squares / size + (is_query ? q_epsilon : k_epsilon)) : 1;
    if (is_query) gain *= scale * (1 + growth * logf(position / period + 1.0f));
    Rope rope = {frequencies, turned, interleaved, magnitude};
    for (int pair = lane; pair < size / 2; pair += group) {
        int2 at = elements_of(rope, pair);
        float2 both = turn_pair(rope, pair, position, norm, x[at.x] * gain, x[at.y] * gain);
        if (is_query)
            queries[slot + at.x] = both.x, queries[slot + at.y] = both.y;
        else
            store(keys, slot + at.x, both.x), store(keys, slot + at.y, both.y);
    }
}

// For a CPU: a thread takes one query through all its keys.
KERNEL void attend_alone(GLOBAL const float* queries, GLOBAL const half* keys, GLOBAL const half* values,
                         int cache_pages, GLOBAL const int* positions, GLOBAL const int* tables, int sequences,
                         int pages, OPTIONAL GLOBAL const int* starts, int tokens, int heads, int kv_heads, int size,
                         int window, OPTIONAL GLOBAL const float* sinks, int ragged, GLOBAL float* out) {
    int64_t index = thread_index();
    int token = index / heads, kv_head = index % heads / (heads / kv_heads), vecs = (size + VEC - 1) / VEC;
    if (token >= tokens) return;
    Place place = place_of(token, cache_pages, positions, tables, sequences, pages, starts);
    int position = place.position;

    Vec16 query[MAX_VECS], mixed[MAX_VECS];
    for (int r = 0; r < vecs; r++) {
        query[r] = position < 0 ? zero_vec() : vec_at(FLOAT32, (Bytes)(queries + index * size), r * VEC, size, ragged);
        mixed[r] = zero_vec();
    }
    float best = sinks ? sinks[index % heads] : -INFINITY, total = 1;
    for (int seen = first_seen(position, window); seen <= position; seen++) {
        int64_t slot = slot_of(place, seen, kv_head, kv_heads, size);
        Sum sum = zero_sum();
        for (int r = 0; r < vecs; r++)
            sum = add_products(sum, query[r], vec_at(FLOAT16, (Bytes)(keys + slot), r * VEC, size, ragged));
        float score = total_of(sum), lesser = expf(-fabsf(score - best));
        float kept = score > best ? lesser : 1, weight = score > best ? 1 : lesser;
        best = fmaxf(best, score), total = total * kept + weight;
        for (int r = 0; r < vecs; r++)
            mixed[r] = blend(mixed[r], kept, vec_at(FLOAT16, (Bytes)(values + slot), r * VEC, size, ragged), weight);
    }
    for (int r = 0; r < vecs; r++) {
        float some[VEC];
        spill(mixed[r], some);
        for (int i = 0; i < min(VEC, size - r * VEC); i++) out[index * size + r * VEC + i] = some[i] / total;
    }
}

// Joins the parts that attention_blocks.cu made of each query's keys, with a thread for each element.
KERNEL void join_splits(GLOBAL const float* parts, int splits, int size, int64_t count, GLOBAL float* out) {
    int64_t index = thread_index();
    if (index >= count) return;
    parts += index / size * splits * (size + 2);
    float best = -FLT_MAX, total = 0, sum = 0;
    for (int split = 0; split < splits; split++) best = fmaxf(best, parts[split * (size + 2) + size]);
    for (int split = 0; split < splits; split++, parts += size + 2) {
        float weight = expf(parts[size] - best);
        total += weight * parts[size + 1], sum += weight * parts[index % size];
    }
    out[index] = total == 0 ? 0 : sum / total;
}

// Multiplies each element by the sigmoid of its gate. Padding stays zero, whatever its gates are.
KERNEL void apply_gates(GLOBAL const float* qkv, int row_width, int width, int size, int64_t count, GLOBAL float* out) {
    int64_t index = thread_index();
    if (index >= count || out[index] == 0) return;
    int column = index % width;
    out[index] /= 1 + expf(-qkv[index / width * row_width + column + (column / size + 1) * size]);
}
