// One pass of a sum: x [outer, length, inner] to sums [outer, parts, inner], which has n elements, one for each group.
// Threads take turns along the axis, so neighbours read neighbouring memory. A group is one thread or, with GROUPS, a
// power of two of them, for which inner must be 1.
// variants: FROM=float,half,bf16 TO=float WIDE=float GROUPS=0,1
// variants: FROM=float,half TO=half WIDE=float GROUPS=0,1
// variants: FROM=float,bf16 TO=bf16 WIDE=float GROUPS=0,1
// variants: FROM=int32_t,int64_t TO=int64_t WIDE=int64_t GROUPS=0
#include "elements.cuh"

KERNEL void partial_sums(GLOBAL const FROM* RESTRICT x, GLOBAL TO* RESTRICT sums, int64_t n, int64_t length,
                         int64_t parts, int64_t inner, int group) {
    if (!GROUPS) group = 1; // which spares two divisions
    int64_t i = thread_index(), stride = parts * inner * group, first = i / stride * length * inner;
    int64_t end = i < n * group ? first + length * inner : 0; // spare threads must still reach the reduction
    WIDE sum = 0;
#ifdef HAS_PTX // other compilers warn that they cannot
#pragma unroll 8
#endif
    for (int64_t at = first + i % stride; at < end; at += stride) sum += get(x, at);
#if GROUPS
    SHARED float scratch[256];
    sum = group_sum(sum, group, scratch);
#endif
    if (i < n * group && i % group == 0) put(sums, i / group, sum);
}
