// `linear` on a CPU, with an optional RMS norm before: a thread multiplies TOKENS tokens by one row from each half.
// The formats are variables, so that a few compilations serve every model.
// variants: T=float TOKENS=4 RAGGED=0
#include "linear.cuh"

KERNEL void linear_rows(LINEAR_PARAMETERS, OPTIONAL GLOBAL const float* norm, float epsilon, int formats) {
    // Neighbours take the same rows, which then come from the cache.
    uint job = thread_index(), groups = (tokens + TOKENS - 1) / TOKENS;
    Group group = group_at(table, first_expert, experts, top_k, job % groups, TOKENS, tokens);
    Share share = share_of(job / groups, 1, gated, rows0, rows1, rows2);
    if (group.top >= group.end || share.first >= share.rows) return;

    int a_format = formats >> 8 * share.which & 255, b_format = gated ? formats >> 8 & 255 : a_format;
    GLOBAL const void* stack = share.which == 0 ? w0 : share.which == 1 ? w1 : w2;
    Bytes a = matrix_of(stack, a_format, group.expert, share.rows, width);
    Bytes b = matrix_of(gated ? w1 : stack, b_format, group.expert, share.rows, width);
    a = row_of(a, a_format, share.first, share.rows, width), b = row_of(b, b_format, share.second, share.rows, width);

    Sum firsts[TOKENS], seconds[TOKENS], squares[TOKENS];
    for (int t = 0; t < TOKENS; t++) firsts[t] = seconds[t] = squares[t] = zero_sum();
    for (uint at = 0; at < width; at += VEC) {
        Vec16 first = vec_at(a_format, a, at, width, RAGGED), second = vec_at(b_format, b, at, width, RAGGED);
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            Bytes token = token_of(x, group, t, width);
            Vec16 inputs = vec_at(X_FORMAT, token, at, width, RAGGED);
            if (norm) {
                squares[t] = add_products(squares[t], inputs, inputs);
                inputs = times(inputs, vec_at(FLOAT32, (Bytes)norm, at, width, RAGGED));
            }
            firsts[t] = add_products(firsts[t], first, inputs), seconds[t] = add_products(seconds[t], second, inputs);
        }
    }

    for (int t = 0; t < min(TOKENS, group.end - group.top); t++) {
        float scale = norm ? rsqrtf(total_of(squares[t]) / width + epsilon) : 1;
        float2 results = finished(scale * total_of(firsts[t]), scale * total_of(seconds[t]), share, 0, group.expert,
                                  bias, up_bias, activation, gated);
        int64_t line = (int64_t)(group.top + t) * columns;
        store_sums(results, residuals_of(share, 0, gated, residual, line), share, 0, gated, out, line);
    }
}
