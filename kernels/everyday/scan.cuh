// Running sums within a tile, which has 64 bytes for each of a block's THREADS. Elements of type FROM are added as
// WIDE.
#pragma once
#include "elements.cuh"

#define BLOCKS 6 // on a multiprocessor, to hide the wait at each barrier

#define ITEMS (int)(64 / sizeof(WIDE)) // neighbouring elements for each thread
#define TILE (THREADS * ITEMS)
#define SLOT(i) ((i) + (i) / (2 * ITEMS)) // the gaps keep threads from asking one bank for their k-th items
#define NOTHING ((WIDE) - 0.0f)           // unlike 0, it leaves -0 as it is

// Leaves in tile[SLOT(i)] the running sums of `count` elements, which start again at each multiple of `period`.
// `tails` has two slots a thread. It ends with a barrier.
DEVICE void scan_tile(GLOBAL const FROM* x, int count, int period, LOCAL WIDE* tile, LOCAL WIDE* tails) {
    int me = threadIdx.x;
    WIDE items[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) items[k] = k * THREADS + me < count ? (WIDE)get(x + me, k * THREADS) : NOTHING;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) tile[SLOT(me) + SLOT(k * THREADS)] = items[k];
    __syncthreads();

    // A thread's tail is the sum of its items since the last start. The first `carried` come before any start.
    int column = me * ITEMS % period, carried = column ? period - column : 0;
    WIDE tail = NOTHING;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        tail = (column ? tail : NOTHING) + tile[SLOT(me * ITEMS) + k], items[k] = tail;
        column = column + 1 < period ? column + 1 : 0;
    }
    int reach = ((column ? column : period) - 1) / ITEMS; // how many threads back that start lies
#pragma unroll
    for (int round = 0; round < 8; round++) {
        LOCAL WIDE* posted = tails + round % 2 * THREADS;
        posted[me] = tail;
        __syncthreads();
        if (1 << round <= reach) tail += posted[me - (1 << round)];
    }
    tails[me] = tail;
    __syncthreads();
    WIDE carry = carried ? tails[me - 1] : NOTHING;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) tile[SLOT(me * ITEMS) + k] = k < carried ? carry + items[k] : items[k];
    __syncthreads();
}

DEVICE void store_tile(GLOBAL TO* out, int count, WIDE carry, LOCAL const WIDE* tile) {
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        int i = k * THREADS + threadIdx.x;
        if (i < count) put(out + threadIdx.x, k * THREADS, carry + tile[SLOT(threadIdx.x) + SLOT(k * THREADS)]);
    }
}
