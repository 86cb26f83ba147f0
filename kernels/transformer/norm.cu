// RMS norm, or layer norm if centered, of each row of x [rows, width], by GROUP threads a row. out may be x.
// variants: T=float,half GROUP=32,256

KERNEL void norm_rows(GLOBAL const T* x, GLOBAL const float* weight, OPTIONAL GLOBAL const float* bias, GLOBAL T* out,
                      int64_t rows, int width, float epsilon, int centered) {
    SHARED float scratch[256];
    int64_t row = thread_index() / GROUP, start = row * width;
    int lane = threadIdx.x % GROUP, end = row < rows ? width : 0; // spare threads must still reach the reductions

    float sum = 0, squares = 0;
    for (int i = lane; centered && i < end; i += GROUP) sum += load(x, start + i);
    float mean = group_sum(sum, GROUP, scratch) / width;
    for (int i = lane; i < end; i += GROUP) {
        float value = load(x, start + i) - mean;
        squares += value * value;
    }
    float scale = rsqrtf(group_sum(squares, GROUP, scratch) / width + epsilon);
    for (int i = lane; i < end; i += GROUP)
        store(out, start + i, (load(x, start + i) - mean) * scale * weight[i] + (bias ? bias[i] : 0));
}
