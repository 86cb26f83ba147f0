// out [tokens, width] = x * parts[:, index], for parts [tokens, count, width]. The grid is [tokens, columns].

KERNEL void multiply_part(GLOBAL const float* x, GLOBAL const float* parts, int count, int width, int index,
                          GLOBAL float* out) {
    int64_t token = blockIdx.x;
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    release_next_kernel();
    await_previous_kernel();
    if (column < width)
        out[token * width + column] = x[token * width + column] * parts[(token * count + index) * width + column];
}
