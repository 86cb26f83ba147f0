// Softmax of each row of x [rows, width], by GROUP threads a row. out may be x.
// variants: T=float,half,bf16 GROUP=1,2,4,8,16,32,64,128,256 HELD=8
// variants: T=float,half,bf16 GROUP=256 HELD=4,16

// A thread's first HELD elements stay in registers, which spares most rows two more readings.
#define FOR_HELD(k) _Pragma("unroll") for (int k = 0; k < HELD; k++) if (k * GROUP < left)
#define FOR_REST(i) for (int64_t i = first + HELD * GROUP; i < end; i += GROUP)

KERNEL void softmax(GLOBAL const T* x, GLOBAL T* out, int64_t rows, int64_t width) {
    SHARED float scratch[256];
    int64_t row = thread_index() / GROUP, first = row * width + threadIdx.x % GROUP;
    int64_t end = row < rows ? (row + 1) * width : first; // spare threads must still reach the reductions
    int left = min(end - first, (int64_t)HELD * GROUP);

    float held[HELD], top = -INFINITY, total = 0;
    FOR_HELD(k) held[k] = load(x + first, k * GROUP);
    FOR_HELD(k) top = fmaxf(top, held[k]);
    FOR_REST(i) top = fmaxf(top, load(x, i));
    top = group_max(top, GROUP, scratch);
    FOR_HELD(k) total += held[k] = expf(held[k] - top);
    FOR_REST(i) total += expf(load(x, i) - top);
    float scale = 1 / group_sum(total, GROUP, scratch);
    FOR_HELD(k) store(out + first, k * GROUP, held[k] * scale);
    FOR_REST(i) store(out, i, expf(load(x, i) - top) * scale);
}
