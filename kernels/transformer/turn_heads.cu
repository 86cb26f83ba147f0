// The queries and keys of texts packed end to end, with their norms and rope, by `group` threads a head.
// qkv is [tokens, heads + 2 * kv_heads, size], and out [tokens, heads + kv_heads, size].
// variants: T=float,half
#include "rope.cuh"

KERNEL void turn_heads(GLOBAL const T* qkv, GLOBAL const int* spans, int tokens, int heads, int kv_heads, int size,
                       OPTIONAL GLOBAL const float* frequencies, int turned, int interleaved, float magnitude,
                       OPTIONAL GLOBAL const float* q_norm, float q_epsilon, OPTIONAL GLOBAL const float* k_norm,
                       float k_epsilon, GLOBAL float* out, int group) {
    SHARED float scratch[256];
    int64_t index = thread_index() / group, token = index / (heads + kv_heads);
    int64_t from = (index + token * kv_heads) * size;
    int lane = threadIdx.x % group, is_query = index % (heads + kv_heads) < heads;
    GLOBAL const float* norm = is_query ? q_norm : k_norm;

    float squares = 0;
    if (q_norm || k_norm) { // spare threads must still reach the reduction
        for (int i = lane; token < tokens && i < size; i += group) squares += load(qkv, from + i) * load(qkv, from + i);
        squares = group_sum(squares, group, scratch);
    }
    if (token >= tokens) return;
    float gain = norm ? rsqrtf(squares / size + (is_query ? q_epsilon : k_epsilon)) : 1;
    int position = token - min(max(spans[2 * token], 0), (int)token);
    Rope rope = {frequencies, turned, interleaved, magnitude};
    for (int pair = lane; pair < size / 2; pair += group) {
        int2 at = elements_of(rope, pair);
        float2 both =
            turn_pair(rope, pair, position, norm, load(qkv, from + at.x) * gain, load(qkv, from + at.y) * gain);
        out[index * size + at.x] = both.x, out[index * size + at.y] = both.y;
    }
}
