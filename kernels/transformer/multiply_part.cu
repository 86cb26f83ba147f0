// out [tokens, width] = x * parts[:, index], for parts [tokens, count, width]. A thread makes one element.

KERNEL void multiply_part(GLOBAL const float* x, GLOBAL const float* parts, int count, int width, int index,
                          GLOBAL float* out, int64_t size) {
    release_next_kernel();
    await_previous_kernel();
    int64_t i = thread_index(), token = i / width, column = i % width;
    if (i < size) out[i] = x[i] * parts[(token * count + index) * width + column];
}
