// One pass of a radix sort of long rows, by the digit at `shift`. A row is cut into `tiles`, and a block takes one.
// Between the two kernels, the counts [rows, digits, tiles] become running sums along their last axis.
// Neighbouring tiles run at the same time, so their short writes meet in the cache. Several tiles a block were slower.
// variants: BITS=32 FRACTION=23 SIGNED=0 ITEMS=16 INDEXED=0,1
// variants: BITS=16 FRACTION=7,10 SIGNED=0 ITEMS=16 INDEXED=0,1
// variants: BITS=32 FRACTION=0 SIGNED=1 ITEMS=16 INDEXED=0,1
// variants: BITS=64 FRACTION=0 SIGNED=1 ITEMS=8 INDEXED=0,1
#include "radix.cuh"

#define BLOCKS (INDEXED ? 3 : 4)                   // on a multiprocessor: the most that leave a thread registers enough
#define LAST_ELEMENT (SIGNED ? SIGN - 1 : HIGHEST) // pads a tile: each digit of its key is the highest

KERNEL MAX_THREADS(THREADS) void count_digits(GLOBAL const void* x, GLOBAL uint* counts, int shift, int length,
                                              int tiles) {
    SHARED uint tally[THREADS];
    int64_t row = blockIdx.x / tiles;
    int me = threadIdx.x, part = blockIdx.x % tiles, count = length - part * TILE;
    GLOBAL const Element* elements = (GLOBAL const Element*)x + row * length + part * TILE + me;
    Key bits[ITEMS];
    EACH_ITEM(k, ITEMS) bits[k] = k * THREADS + me < count ? elements[k * THREADS] : 0;
    tally[me] = 0;
    __syncthreads();
    EACH_ITEM(k, ITEMS) if (k * THREADS + me < count) atomicAdd(tally + digit_of(key_of(bits[k], 0), shift), 1u);
    __syncthreads();
    counts[(row * THREADS + me) * tiles + part] = tally[me];
}

// A tile is put in order in shared memory first, so that the elements with one digit are written side by side.
// With INDEXED, each element's first position goes along: from `order`, if any, to `next_order` or at last `indices`.
KERNEL void __launch_bounds__(THREADS, BLOCKS)
    scatter_digits(GLOBAL const void* RESTRICT x, OPTIONAL GLOBAL const uint* RESTRICT order,
                   GLOBAL const uint* running_counts, OPTIONAL GLOBAL void* values, OPTIONAL GLOBAL uint* next_order,
                   OPTIONAL GLOBAL int64_t* indices, int shift, int length, int tiles) {
    SHARED Key tile[TILE];
    SHARED ushort counts[WARPS * THREADS];
    SHARED uint sums[THREADS];
    SHARED uint moves[THREADS]; // for each digit, from a place in the tile to one in the row
    int64_t row = blockIdx.x / tiles, first = row * length;
    int me = threadIdx.x, part = blockIdx.x % tiles, count = length - part * TILE, slot = slot_of(0, ITEMS);
    uint at = (uint)part * TILE + slot;
    GLOBAL const Element* elements = (GLOBAL const Element*)x + first + at;
    Key held[ITEMS];
    EACH_ITEM(k, ITEMS) held[k] = slot + 32 * k < count ? elements[32 * k] : LAST_ELEMENT;

    GLOBAL const uint* running = running_counts + (row * THREADS + me) * tiles; // for the digit `me`
    uint earlier = part ? running[part - 1] : 0, next = earlier + sum_before(running[tiles - 1], sums);
    int places[ITEMS];
    EACH_ITEM(k, ITEMS) places[k] = digit_of(key_of(held[k], 0), shift);
    moves[me] = next - rank_digits(places, ITEMS, counts, sums, (LOCAL uint*)tile);
    EACH_ITEM(k, ITEMS) tile[places[k]] = held[k];
#if INDEXED
    EACH_ITEM(k, ITEMS) held[k] = order && slot + 32 * k < count ? (order + first + at)[32 * k] : at + 32 * k;
#endif
    __syncthreads();

    uint targets[ITEMS];
    EACH_ITEM(k, ITEMS) {
        int i = k * THREADS + me;
        targets[k] = moves[digit_of(key_of(tile[i], 0), shift)] + i;
        if (i < count && values) ((GLOBAL Element*)values + first)[targets[k]] = tile[i];
    }
#if INDEXED
    __syncthreads();
    EACH_ITEM(k, ITEMS) tile[places[k]] = held[k];
    __syncthreads();
    EACH_ITEM(k, ITEMS) {
        int i = k * THREADS + me;
        if (i < count && next_order) (next_order + first)[targets[k]] = tile[i];
        if (i < count && indices) (indices + first)[targets[k]] = tile[i];
    }
#endif
}
