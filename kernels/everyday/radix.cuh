// One step of a radix sort within a block: where each element of a tile goes, in a stable order by a digit.
// A thread has up to ITEMS elements. Each 32 threads take a stretch of the tile, 32 neighbouring elements at a time.
#pragma once
#include "ordering.cuh"

#ifndef THREADS
#define THREADS 256 // and digits
#endif
#define DIGIT_BITS (THREADS == 256 ? 8 : THREADS == 128 ? 7 : THREADS == 64 ? 6 : 5)
#define WARPS (THREADS / 32)
#define TILE (THREADS * ITEMS)

#define EACH_ITEM(k, items) _Pragma("unroll") for (int k = 0; k < ITEMS; k++) if (k < items)

DEVICE int digit_of(Key key, int shift) { return key >> shift & (THREADS - 1); }

// Where in the tile this thread's k-th element is, when each has `items`.
DEVICE int slot_of(int k, int items) { return (threadIdx.x / 32 * items + k) * 32 + threadIdx.x % 32; }

#ifdef HAS_PTX
DEVICE void sync_lanes() { asm volatile("bar.warp.sync -1;" ::: "memory"); }

// The lanes that have the same digit as this one.
DEVICE uint peers_of(int digit) {
    uint peers = ~0u;
#pragma unroll
    for (int bit = 0; bit < DIGIT_BITS; bit++) {
        uint alike;
        asm volatile("{.reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0;}"
                     : "=r"(alike)
                     : "r"(digit & 1 << bit));
        peers &= alike;
    }
    return peers;
}
#endif

// The sum of the values of the threads before this one. `sums` has a slot for each. A barrier must pass between calls.
DEVICE uint sum_before(uint value, LOCAL uint* sums) {
#ifdef HAS_PTX
    uint through = value, lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        uint earlier;
        asm volatile("shfl.sync.up.b32 %0, %1, %2, 0, -1;" : "=r"(earlier) : "r"(through), "r"(step));
        if (lane >= step) through += earlier;
    }
    if (lane == 31) sums[threadIdx.x / 32] = through;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < WARPS - 1; warp++) through += warp < threadIdx.x / 32 ? sums[warp] : 0;
    return through - value;
#else
    sums[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int i = 1; i < THREADS; i++) sums[i] += sums[i - 1];
    __syncthreads();
    return sums[threadIdx.x] - value;
#endif
}

// Turns each of `places` from a digit into a place. Gives the first place of the digit `threadIdx.x`.
// `counts` is [WARPS, digits]. `spare` has a slot for each element, and may be in use until the call.
DEVICE uint rank_digits(int* places, int items, LOCAL ushort* counts, LOCAL uint* sums, LOCAL uint* spare) {
    int me = threadIdx.x, lane = me % 32;
    LOCAL ushort* own = counts + me / 32 * THREADS;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREADS; i += 32) own[i + lane] = 0;

    // Above its digit, each element gets the number of its like before it in the stretch.
#ifdef HAS_PTX
    EACH_ITEM(k, items) {
        sync_lanes();
        uint peers = peers_of(places[k]), before = own[places[k]] + __popc(peers & ((1u << lane) - 1));
        sync_lanes();
        if (peers >> lane == 1) own[places[k]] = before + 1;
        places[k] |= before << 8;
    }
#else
    EACH_ITEM(k, items) spare[slot_of(k, items)] = places[k];
    __syncthreads();
    if (me < WARPS)
        for (int i = me * items * 32; i < (me + 1) * items * 32; i++)
            spare[i] |= counts[me * THREADS + spare[i]]++ << 8;
    __syncthreads();
    EACH_ITEM(k, items) places[k] = spare[slot_of(k, items)];
#endif
    __syncthreads();

    uint total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += counts[warp * THREADS + me];
    uint first = sum_before(total, sums), next = first;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        uint count = counts[warp * THREADS + me]; // read again: PoCL 7 loses them if they are kept across the barrier
        counts[warp * THREADS + me] = next, next += count;
    }
    __syncthreads();
    EACH_ITEM(k, items) places[k] = own[places[k] & 255] + (places[k] >> 8);
    return first;
}
