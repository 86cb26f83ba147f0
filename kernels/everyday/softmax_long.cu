// Softmax of rows that are too few to fill the device. A block takes one of the `parts` of a row. out may be x.
// `tops` and `totals` [rows, parts] have each part's largest value, and its sum of exponentials relative to that.
// variants: T=float,half,bf16

struct Span {
    int64_t first, end;
};

DEVICE Span own_span(int64_t width, int parts) {
    int64_t length = (width + parts - 1) / parts, row = blockIdx.x / parts, first = blockIdx.x % parts * length;
    return Span{row * width + first + threadIdx.x, row * width + min(first + length, width)};
}

KERNEL void summarise_parts(GLOBAL const T* x, GLOBAL float* tops, GLOBAL float* totals, int64_t width, int parts) {
    SHARED float scratch[256];
    Span span = own_span(width, parts);
    float top = -FLT_MAX, total = 0; // finite, so that a part that is all minus infinity adds 0, and not NaN
    for (int64_t i = span.first; i < span.end; i += blockDim.x) top = fmaxf(top, load(x, i));
    top = group_max(top, blockDim.x, scratch);
    for (int64_t i = span.first; i < span.end; i += blockDim.x) total += expf(load(x, i) - top);
    total = group_sum(total, blockDim.x, scratch);
    if (threadIdx.x == 0) tops[blockIdx.x] = top, totals[blockIdx.x] = total;
}

KERNEL void scale_parts(GLOBAL const T* x, GLOBAL const float* tops, GLOBAL const float* totals, GLOBAL T* out,
                        int64_t width, int parts) {
    SHARED float scratch[256];
    int row_start = blockIdx.x / parts * parts, first = row_start + threadIdx.x, end = row_start + parts;
    float top = -FLT_MAX, total = 0;
    for (int part = first; part < end; part += blockDim.x) top = fmaxf(top, tops[part]);
    top = group_max(top, blockDim.x, scratch);
    for (int part = first; part < end; part += blockDim.x) total += totals[part] * expf(tops[part] - top);
    float scale = 1 / group_sum(total, blockDim.x, scratch);

    Span span = own_span(width, parts);
    for (int64_t i = span.first; i < span.end; i += blockDim.x) store(out, i, expf(load(x, i) - top) * scale);
}
