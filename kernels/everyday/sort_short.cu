// Stable sorts of rows that fit a tile. A block takes `span` of the `size` elements, which is whole rows.
// It writes their `values` in order, or their `indices` within the row.
// variants: BITS=32 FRACTION=23 SIGNED=0 ITEMS=8
// variants: BITS=16 FRACTION=7,10 SIGNED=0 ITEMS=8
// variants: BITS=32 FRACTION=0 SIGNED=1 ITEMS=8
// variants: BITS=64 FRACTION=0 SIGNED=1 ITEMS=4
#include "radix.cuh"

#define PADDING (THREADS - 1) // the digit for places past the last element, which thus stay there

// Gives their number. It ends with a barrier.
DEVICE int load_keys(GLOBAL const Element* x, int64_t size, int span, LOCAL Key* keys) {
    int count = min((int64_t)span, size - (int64_t)blockIdx.x * span);
    EACH_ITEM(k, ITEMS) keys[k * THREADS + threadIdx.x] = key_of(x[min(k * THREADS + (int)threadIdx.x, count - 1)], 0);
    __syncthreads();
    return count;
}

// Exact for the places of a tile, and much cheaper than a division.
DEVICE int row_of(int place, int length) { return (place + 0.5f) * (1.0f / length); }

// For the shortest rows: an element's place is the number of those that go before it.
KERNEL MAX_THREADS(THREADS) void sort_by_counting(GLOBAL const void* x, OPTIONAL GLOBAL void* values,
                                                  OPTIONAL GLOBAL int64_t* indices, int64_t size, int length,
                                                  int span) {
    SHARED Key keys[TILE];
    int64_t first = (int64_t)blockIdx.x * span;
    GLOBAL const Element* elements = (GLOBAL const Element*)x + first;
    int count = load_keys(elements, size, span, keys);
    for (int i = threadIdx.x; i < count; i += THREADS) {
        int start = row_of(i, length) * length, place = start;
        Key own = keys[i];
        for (int other = start; other < start + length; other++) {
#if BITS == 64
            place += other < i ? keys[other] <= own : keys[other] < own;
#else
            place += ((uint64_t)keys[other] << 32 | (uint)other) < ((uint64_t)own << 32 | (uint)i);
#endif
        }
        if (values) ((GLOBAL Element*)values)[first + place] = elements[i];
        if (indices) indices[first + place] = i - start;
    }
}

// The keys stay put while their order is sorted, a digit at a time. A last digit, the row, parts the rows again.
KERNEL MAX_THREADS(THREADS) void sort_by_digits(GLOBAL const void* x, OPTIONAL GLOBAL void* values,
                                                OPTIONAL GLOBAL int64_t* indices, int64_t size, int length, int span) {
    SHARED Key keys[TILE];
    SHARED uint order[TILE];
    SHARED ushort counts[WARPS * THREADS];
    SHARED uint sums[THREADS];
    int64_t first = (int64_t)blockIdx.x * span;
    GLOBAL const Element* elements = (GLOBAL const Element*)x + first;
    int count = load_keys(elements, size, span, keys), items = (count + THREADS - 1) / THREADS;

    for (int shift = 0; shift < (count > length ? BITS + DIGIT_BITS : BITS); shift += DIGIT_BITS) {
        int held[ITEMS], places[ITEMS];
        EACH_ITEM(k, items) {
            int i = held[k] = shift ? order[slot_of(k, items)] : slot_of(k, items);
            places[k] = i >= count ? PADDING : shift < BITS ? digit_of(keys[i], shift) : row_of(i, length);
        }
        rank_digits(places, items, counts, sums, order);
        EACH_ITEM(k, items) order[places[k]] = held[k];
        __syncthreads();
    }
    EACH_ITEM(k, items) {
        int i = k * THREADS + threadIdx.x;
        if (i < count && values) ((GLOBAL Element*)values)[first + i] = elements[order[i]];
        if (i < count && indices) indices[first + i] = order[i] - row_of(i, length) * length;
    }
}
