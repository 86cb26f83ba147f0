// Makes the heads of packed texts ready for flash.cu: norms, rope and rounding, a warp a head. qkv is
// [tokens, heads + 2 * kv_heads, SIZE], and out has each head's tokens together. Queries are scaled for base 2.
// variants: T=half SIZE=64 TURNED=32 INTERLEAVED=0 ASYNC=0
// targets: sm_75+
#include "../llm/heads.cuh"

constexpr int AT_ONCE = ROOM <= 64 ? 12 : ROOM <= 128 ? 6 : 3; // heads whose loads are on their way together

// The grid is [tokens / warps, heads / AT_ONCE]. A warp takes one token.
KERNEL void turn(const T* qkv, const int2* spans, int tokens, int heads, int kv_heads, float scale,
                 OPTIONAL const float* frequencies, float magnitude, OPTIONAL const float* q_norm, float q_epsilon,
                 OPTIONAL const float* k_norm, float k_epsilon, half* out) {
    release_next_kernel();
    await_previous_kernel();
    int token = thread_index() / 32, first = blockIdx.y * AT_ONCE, all = heads + 2 * kv_heads;
    if (token >= tokens) return;
    Head some[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) some[i] =
        Head::read(qkv + ((int64_t)token * all + min(first + i, all - 1)) * SIZE);
    Head turns = Head::turns(frequencies, token - min(max(spans[token].x, 0), token), magnitude);
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int head = first + i;
        if (head >= all) break;
        bool query = head < heads, value = head >= heads + kv_heads;
        if (const float* norm = query ? q_norm : value ? nullptr : k_norm)
            some[i].normalise(Head::read(norm), query ? q_epsilon : k_epsilon);
        if (!value) some[i].turn(turns, query ? scale * LOG2_E : 1);
        some[i].write(out + ((int64_t)head * tokens + token) * SIZE);
    }
}
