// Attention within texts packed end to end. qkv is [tokens, 3, heads, HEAD], and out [tokens, heads, HEAD].
// A thread takes one query of one head through its text's keys, with a running softmax. Neighbouring threads mostly
// share a text, so they read the same key at the same time.
// variants: T=float,half HEAD=32,64

#define QUADS ((HEAD + 3) / 4)

// Elements 4 * quad and on of the head that starts at `start`, with zeros past its end.
DEVICE float4 load_quad(GLOBAL const T* qkv, int64_t start, int quad) {
    int left = HEAD - 4 * quad;
    int64_t i = start + 4 * quad;
    if (left >= 4) return load4(qkv, i);
    return make_float4(load(qkv, i), left > 1 ? load(qkv, i + 1) : 0, left > 2 ? load(qkv, i + 2) : 0, 0);
}

KERNEL void encoder_attention(GLOBAL const T* RESTRICT qkv, GLOBAL const int* spans, OPTIONAL GLOBAL const float* bias,
                              int reach, GLOBAL T* RESTRICT out, int tokens) {
    int token = thread_index(), head = blockIdx.y;
    if (token >= tokens) return;
    int64_t width = gridDim.y * HEAD;

    float4 query[QUADS];
    float sums[4 * QUADS] = {0}, top = -FLT_MAX, total = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) query[i] = load_quad(qkv, 3 * width * token + head * HEAD, i);

    int end = min(max(spans[2 * token + 1], token + 1), tokens);
    for (int other = min(max(spans[2 * token], 0), token); other < end; other++) {
        int64_t key = 3 * width * other + width + head * HEAD;
        float4 dots = make_float4(0, 0, 0, 0);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float4 q = query[i], k = load_quad(qkv, key, i);
            dots.x += q.x * k.x, dots.y += q.y * k.y, dots.z += q.z * k.z, dots.w += q.w * k.w;
        }
        float score = (dots.x + dots.y + dots.z + dots.w) * rsqrtf(HEAD);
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
            float4 v = load_quad(qkv, key + width, i);
            sums[4 * i] += weight * v.x, sums[4 * i + 1] += weight * v.y;
            sums[4 * i + 2] += weight * v.z, sums[4 * i + 3] += weight * v.w;
        }
    }
#pragma unroll
    for (int i = 0; i < HEAD; i++) store(out, width * token + head * HEAD + i, sums[i] / total);
}
