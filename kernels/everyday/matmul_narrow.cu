// `matmul` with few columns, which would leave most of a tile empty. GROUP threads sum each element of out.
// variants: T=float,half,bf16 GROUP=4,32,256

KERNEL void matmul_narrow(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t n, int64_t inner, int columns) {
    SHARED float scratch[256];
    int64_t i = thread_index() / GROUP, end = i < n ? inner : 0; // spare threads must still reach the reduction
    int64_t row = i / columns * inner, column = i % columns, k = threadIdx.x % GROUP;

    float sums[4] = {0};
    for (; k + 3 * GROUP < end; k += 4 * GROUP)
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[j] += load(a, row + k + j * GROUP) * load(b, (k + j * GROUP) * columns + column);
    for (; k < end; k += GROUP) sums[0] += load(a, row + k) * load(b, k * columns + column);
    float sum = group_sum((sums[0] + sums[1]) + (sums[2] + sums[3]), GROUP, scratch);
    if (i < n && threadIdx.x % GROUP == 0) store(out, i, sum);
}
