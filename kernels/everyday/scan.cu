// Running sums of the parts of an axis. `carries`, if given, holds the running totals of those parts. out may be x.
// With TOTALS, out gets only each part's total.
// variants: FROM=float,half,bf16 TO=float WIDE=float TOTALS=0,1
// variants: FROM=half TO=half WIDE=float TOTALS=0
// variants: FROM=bf16 TO=bf16 WIDE=float TOTALS=0
// variants: FROM=int32_t,int64_t TO=int64_t WIDE=int64_t TOTALS=0,1
// variants: FROM=uint32_t TO=uint32_t WIDE=uint32_t TOTALS=0
#include "scan.cuh"

#define BATCH 8

// For the last axis. Each `stretch` of x is cut into `tiles` of `span` elements, and a block takes one.
KERNEL void __launch_bounds__(THREADS, BLOCKS)
    scan_by_tiles(GLOBAL const FROM* x, OPTIONAL GLOBAL const WIDE* carries, GLOBAL TO* out, int64_t stretch, int span,
                  int tiles, int period) {
    SHARED WIDE tile[SLOT(TILE)];
    SHARED WIDE tails[2 * THREADS];
    int64_t part = blockIdx.x % tiles, first = blockIdx.x / tiles * stretch + part * span;
    int count = min((int64_t)span, stretch - part * span);
    WIDE carry = carries && part ? carries[blockIdx.x - 1] : NOTHING;
    scan_tile(x + first, count, period, tile, tails);
    if (!TOTALS)
        store_tile(out + first, count, carry, tile);
    else if (threadIdx.x == 0)
        put(out, blockIdx.x, tile[SLOT(count - 1)]);
}

// For x [outer, length, inner]. Each of n threads takes `span` of the length, and is one of [outer, parts, inner].
KERNEL void scan_by_threads(GLOBAL const FROM* x, OPTIONAL GLOBAL const WIDE* carries, GLOBAL TO* out, int64_t n,
                            int64_t length, int64_t inner, int span) {
    int64_t me = thread_index(), parts = (length + span - 1) / span, start = me / inner % parts * span;
    if (me >= n) return;
    int64_t first = (me / inner / parts * length + start) * inner + me % inner;
    int count = min((int64_t)span, length - start);
    WIDE carry = carries && start ? carries[me - inner] : NOTHING, sum = NOTHING;
    for (int i = 0; i < count; i += BATCH) {
        WIDE batch[BATCH]; // since out may be x, a compiler would not load ahead of a store
#pragma unroll
        for (int k = 0; k < BATCH; k++) batch[k] = i + k < count ? (WIDE)get(x, first + (i + k) * inner) : NOTHING;
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            sum += batch[k];
            if (!TOTALS && i + k < count) put(out, first + (i + k) * inner, carry + sum);
        }
    }
    if (TOTALS) put(out, me, sum);
}
