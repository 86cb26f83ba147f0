// One pass of a sum: x [outer, length, inner] to sums [outer, parts, inner], which has n elements, one a thread.
// A part takes every parts-th element, so neighbouring threads read neighbouring memory whichever axis is summed.
// variants: FROM=float,half,bf16 TO=float WIDE=float
// variants: FROM=float,half TO=half WIDE=float
// variants: FROM=float,bf16 TO=bf16 WIDE=float
// variants: FROM=int32_t,int64_t TO=int64_t WIDE=int64_t
#include "elements.cuh"

KERNEL void partial_sums(GLOBAL const FROM* RESTRICT x, GLOBAL TO* RESTRICT sums, int64_t n, int64_t length,
                         int64_t parts, int64_t inner) {
    int64_t i = thread_index(), stride = parts * inner;
    if (i >= n) return;
    x += i / stride * length * inner;
    WIDE sum = 0;
#ifdef HAS_PTX // other compilers warn that they cannot
#pragma unroll 8
#endif
    for (int64_t at = i % stride; at < length * inner; at += stride) sum += get(x, at);
    put(sums, i, sum);
}
