// out [texts, width] from the rows of x [tokens, width] that each text's span covers. A thread makes one element.
// variants: T=float,half

enum { POOL_MEAN, POOL_MAX, POOL_FIRST, POOL_LAST };

KERNEL void pool_rows(GLOBAL const T* x, int tokens, int width, GLOBAL const int* spans, int mode, GLOBAL float* out,
                      int64_t size) {
    release_next_kernel();
    await_previous_kernel();
    int64_t i = thread_index(), text = i / width, column = i % width;
    if (i >= size) return;
    int64_t first = max(spans[2 * text], 0), end = min(spans[2 * text + 1], tokens);
    if (first >= end) {
        out[i] = 0;
        return;
    }

    float result = load(x, (mode == POOL_LAST ? end - 1 : first) * width + column);
    if (mode == POOL_MEAN || mode == POOL_MAX)
        for (int64_t row = first + 1; row < end; row++) {
            float value = load(x, row * width + column);
            // Not fmaxf, which would hide a NaN.
            result = mode == POOL_MEAN ? result + value : value > result || value != value ? value : result;
        }
    out[i] = mode == POOL_MEAN ? result / (end - first) : result;
}
