// Works out again each cosine that similarity.cu left as NaN, from rows divided by their peaks. One thread a pair.

DEVICE float peak_of(GLOBAL const float* x, int width) {
    float peak = 0;
    for (int i = 0; i < width; i++) peak = fmaxf(peak, fabsf(x[i]));
    return peak > 0 ? peak : 1;
}

KERNEL void mend_cosines(GLOBAL const float* queries, GLOBAL const float* vectors, int count, int64_t rows, int width,
                         GLOBAL float* out) {
    int64_t pair = thread_index();
    if (pair >= count * rows || out[pair] == out[pair]) return;
    GLOBAL const float *q = queries + pair / rows * width, *x = vectors + pair % rows * width;
    float query_peak = peak_of(q, width), row_peak = peak_of(x, width), dot = 0, query_squares = 0, row_squares = 0;
    for (int i = 0; i < width; i++) {
        float a = q[i] / query_peak, b = x[i] / row_peak;
        dot += a * b, query_squares += a * a, row_squares += b * b;
    }
    out[pair] = query_squares * row_squares == 0 ? 0 : dot / sqrtf(query_squares * row_squares);
}
