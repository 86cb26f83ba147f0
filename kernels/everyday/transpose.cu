// out [outer, columns, rows] from x [outer, rows, columns], which have n elements of the size of T.
// variants: T=uint16_t,uint32_t,uint64_t

KERNEL void swap_axes(GLOBAL const void* RESTRICT x, GLOBAL void* RESTRICT out, int64_t n, int64_t rows,
                      int64_t columns) {
    int64_t i = thread_index(), line = i / rows, outer = line / columns;
    if (i < n) ((GLOBAL T*)out)[i] = ((GLOBAL const T*)x)[(outer * rows + i % rows) * columns + line % columns];
}
