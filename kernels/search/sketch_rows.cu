// The int8 copy of vectors [rows, width] that a search scans.
// variants: METRIC=DOT,L2 GROUP=4,32,256
#include "quantize.cuh"

// The mean of rows spread evenly through the vectors, by one thread a column.
KERNEL void sample_mean(GLOBAL const float* vectors, int64_t rows, int width, int samples, GLOBAL float* mean) {
    int column = thread_index();
    if (column >= width) return;
    float sum = 0;
    for (int i = 0; i < samples; i++) sum += vectors[i * rows / samples * width + column];
    mean[column] = sum / samples;
}

// GROUP threads a row. centre [2, width] is the mean and its direction. A row's terms are its bias, then its radius
// and its step as the high and the low bfloat16 of one word.
KERNEL void sketch_rows(GLOBAL const float* vectors, GLOBAL const float* centre, int64_t rows, int width,
                        GLOBAL int8_t* codes, GLOBAL uint2* terms) {
    SHARED float scratch[256];
    int64_t row = thread_index() / GROUP;
    int mine = row < rows ? width : 0;
    GLOBAL const float* x = vectors + row * mine;
    Rounded y = quantize(x, centre, 1, mine, codes + row * code_stride(mine), scratch);

    float along = 0, slack = rounding_slack(width);
    for (int i = threadIdx.x % GROUP; METRIC == DOT && i < mine; i += GROUP)
        along = fmaf(centre[width + i], x[i] - centre[i], along);
    float bias = METRIC == DOT ? group_sum(along, GROUP, scratch) : y.squares * (slack - 1);
    float radius = round_up(fmaxf(y.residual, y.coded / 128) * (1 + slack));
    if (mine && threadIdx.x % GROUP == 0)
        terms[row] = make_uint2(__float_as_uint(bias), __float_as_uint(radius) | __float_as_uint(y.step) >> 16);
}
