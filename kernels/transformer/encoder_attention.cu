// Attention within texts packed end to end. qkv is [tokens, heads + 2 * kv_heads, HEAD], and out [tokens, heads, HEAD].
// Queries and keys come from `turned`, which may be qkv, and whose rows are `pitch` apart. A token sees those that are
// less than `before` behind it and less than `after` ahead.
// A thread takes one query of one head through its text's keys, with a running softmax. Neighbouring threads mostly
// share a text, so they read the same key at the same time.
// variants: T=float TURNED=float HEAD=32,64
// variants: T=half TURNED=half HEAD=32,64

#define QUADS ((HEAD + 3) / 4)

// Elements 4 * quad and on of the head that starts at `start`, with zeros past its end.
template <class Stored> DEVICE float4 load_quad(GLOBAL const Stored* from, int64_t start, int quad) {
    int left = HEAD - 4 * quad;
    int64_t i = start + 4 * quad;
    if (left >= 4) return load4(from, i);
    return make_float4(load(from, i), left > 1 ? load(from, i + 1) : 0, left > 2 ? load(from, i + 2) : 0, 0);
}

KERNEL void encoder_attention(GLOBAL const TURNED* turned, int64_t pitch, GLOBAL const T* qkv, int kv_heads,
                              GLOBAL const int* spans, int before, int after, float scale,
                              OPTIONAL GLOBAL const float* bias, int reach, GLOBAL T* RESTRICT out, int tokens) {
    int token = thread_index(), head = blockIdx.y, heads = gridDim.y;
    if (token >= tokens) return;
    int64_t width = heads * HEAD, keys = width + head / (heads / kv_heads) * HEAD, kv_width = kv_heads * HEAD;

    float4 query[QUADS];
    float sums[4 * QUADS] = {0}, top = -FLT_MAX, total = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) query[i] = load_quad(turned, pitch * token + head * HEAD, i);

    int end = token + min(min(max(spans[2 * token + 1], token + 1), tokens) - token, after);
    for (int other = max(min(max(spans[2 * token], 0), token), token - before + 1); other < end; other++) {
        int64_t key = pitch * other + keys, value = (width + 2 * kv_width) * other + keys + kv_width;
        float4 dots = make_float4(0, 0, 0, 0);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float4 q = query[i], k = load_quad(turned, key, i);
            dots.x += q.x * k.x, dots.y += q.y * k.y, dots.z += q.z * k.z, dots.w += q.w * k.w;
        }
        float score = (dots.x + dots.y + dots.z + dots.w) * scale;
        if (bias) score += bias[head * (2 * reach + 1) + reach + min(max(other - token, -reach), reach)];
        if (score > top) {
            float fade = expf(top - score);
#pragma unroll
            for (int i = 0; i < HEAD; i++) sums[i] *= fade;
            total *= fade, top = score;
        }
        float weight = expf(score - top);
        total += weight;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float4 v = load_quad(qkv, value, i);
            sums[4 * i] += weight * v.x, sums[4 * i + 1] += weight * v.y;
            sums[4 * i + 2] += weight * v.z, sums[4 * i + 3] += weight * v.w;
        }
    }
#pragma unroll
    for (int i = 0; i < HEAD; i++) store(out, width * token + head * HEAD + i, sums[i] / total);
}
