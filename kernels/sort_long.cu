// One pass of a radix sort of long rows, by the digit at `shift`. A row is cut into `parts` of `span` elements, and a
// block takes one. Between the two kernels, the counts [rows, digits, parts] become running sums along their last axis.
// variants: BITS=32 FRACTION=23 SIGNED=0 ITEMS=16 INDEXED=0,1
// variants: BITS=16 FRACTION=7,10 SIGNED=0 ITEMS=16 INDEXED=0,1
// variants: BITS=32 FRACTION=0 SIGNED=1 ITEMS=16 INDEXED=0,1
// variants: BITS=64 FRACTION=0 SIGNED=1 ITEMS=8 INDEXED=0,1
#include "radix.cuh"

#ifndef BLOCKS // on a multiprocessor: the most that leave a thread registers enough
#define BLOCKS (INDEXED ? 3 : 4)
#endif

#define LAST_ELEMENT (SIGNED ? SIGN - 1 : HIGHEST) // pads a tile: each digit of its key is the highest

KERNEL MAX_THREADS(THREADS) void count_digits(GLOBAL const void* x, GLOBAL uint* counts, int shift, int length,
                                              int span, int parts) {
    SHARED uint tally[THREADS];
    int64_t row = blockIdx.x / parts;
    int me = threadIdx.x, part = blockIdx.x % parts, count = min(span, length - part * span);
    GLOBAL const Element* elements = (GLOBAL const Element*)x + row * length + part * span;
    tally[me] = 0;
    __syncthreads();
    for (int i = me; i < count; i += TILE) {
        Key bits[ITEMS];
        EACH_ITEM(k, ITEMS) bits[k] = i + k * THREADS < count ? (elements + i)[k * THREADS] : 0;
        EACH_ITEM(k, ITEMS) if (i + k * THREADS < count) atomicAdd(tally + digit_of(key_of(bits[k], 0), shift), 1u);
    }
    __syncthreads();
    counts[(row * THREADS + me) * parts + part] = tally[me];
}

// A tile is put in order in shared memory first, so that the elements with one digit are written side by side.
// With INDEXED, each element's first position goes along: from `order`, if any, to `next_order` or at last `indices`.
KERNEL void __launch_bounds__(THREADS, BLOCKS)
    scatter_digits(GLOBAL const void* RESTRICT x, OPTIONAL GLOBAL const uint* RESTRICT order,
                   GLOBAL const uint* running_counts, OPTIONAL GLOBAL void* values, OPTIONAL GLOBAL uint* next_order,
                   OPTIONAL GLOBAL int64_t* indices, int shift, int length, int span, int parts) {
    SHARED Key tile[TILE];
    SHARED ushort counts[WARPS * THREADS];
    SHARED uint sums[THREADS];
    SHARED uint moves[THREADS]; // for each digit, from a place in the tile to one in the row
    int64_t row = blockIdx.x / parts, first = row * length;
    int me = threadIdx.x, part = blockIdx.x % parts;
    GLOBAL const uint* running = running_counts + (row * THREADS + me) * parts;
    uint next = (part ? running[part - 1] : 0) + sum_before(running[parts - 1], sums); // for the digit `me`

    for (int start = part * span, left = min(span, length - start); left > 0; left -= TILE) {
        int count = min(left, TILE), slot = slot_of(0, ITEMS), places[ITEMS];
        GLOBAL const Element* elements = (GLOBAL const Element*)x + first + start + slot;
        Key held[ITEMS];
        EACH_ITEM(k, ITEMS) held[k] = slot + 32 * k < count ? elements[32 * k] : LAST_ELEMENT;
        EACH_ITEM(k, ITEMS) places[k] = digit_of(key_of(held[k], 0), shift);
        uint2 found = rank_digits(places, ITEMS, counts, sums, (LOCAL uint*)tile);
        moves[me] = next - found.x, next += found.y;
        EACH_ITEM(k, ITEMS) tile[places[k]] = held[k];
        __syncthreads();

        uint targets[ITEMS];
        EACH_ITEM(k, ITEMS) {
            int i = k * THREADS + me;
            targets[k] = moves[digit_of(key_of(tile[i], 0), shift)] + i;
            if (i < count && values) ((GLOBAL Element*)values + first)[targets[k]] = tile[i];
        }
#if INDEXED
        uint at = (uint)start + slot;
        EACH_ITEM(k, ITEMS) held[k] = order && slot + 32 * k < count ? (order + first + at)[32 * k] : at + 32 * k;
        __syncthreads();
        EACH_ITEM(k, ITEMS) tile[places[k]] = held[k];
        __syncthreads();
        EACH_ITEM(k, ITEMS) {
            int i = k * THREADS + me;
            if (i < count && next_order) (next_order + first)[targets[k]] = tile[i];
            if (i < count && indices) (indices + first)[targets[k]] = tile[i];
        }
#endif
        start += count;
    }
}
