// The k highest of each row of x, for rows too short for a block. An element's place is the number that go before it.
// variants: T=float,half,bf16
#include "ranking.cuh"

KERNEL void topk_by_counting(GLOBAL const T* RESTRICT x, GLOBAL T* values, GLOBAL int64_t* indices, int64_t size,
                             int width, int k) {
    int64_t element = thread_index(), row = element / width;
    if (element >= size) return;
    x += row * width;
    int index = element - row * width, place = 0;
    uint own = rank_bits(load(x, index), 0);
    for (int other = 0; other < width; other++) {
        uint key = rank_bits(load(x, other), 0);
        place += other < index ? key >= own : key > own;
    }
    if (place >= k) return;
    values[row * k + place] = x[index];
    indices[row * k + place] = index;
}
