// Softmax of each row of x [rows, width], by GROUP threads a row. out may be x.
// variants: T=float,half,bf16 GROUP=4,32,256

KERNEL void softmax(GLOBAL const T* x, GLOBAL T* out, int64_t rows, int64_t width) {
    SHARED float scratch[256];
    int64_t row = thread_index() / GROUP, first = row * width + threadIdx.x % GROUP;
    int64_t end = row < rows ? (row + 1) * width : 0; // spare threads must still reach the reductions

    float top = -INFINITY, total = 0;
    for (int64_t i = first; i < end; i += GROUP) top = fmaxf(top, load(x, i));
    top = group_max(top, GROUP, scratch);
    for (int64_t i = first; i < end; i += GROUP) total += expf(load(x, i) - top);
    total = group_sum(total, GROUP, scratch);
    for (int64_t i = first; i < end; i += GROUP) store(out, i, expf(load(x, i) - top) / total);
}
