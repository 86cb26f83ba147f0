// Running sums of long rows in one pass, with a block for each tile. out may be x.
//
// This is decoupled look-back with a fixed shape, so that floats add in the same order in every run. A block posts its
// tile's total, and the last of each GROUP posts the group's. It then waits for the earlier tiles of its own group, and
// for the earlier groups. No post waits for another of its kind, and blocks start in order, so the wait is short.
// targets: sm_60+
// variants: FROM=float TO=float WIDE=float
// variants: FROM=int32_t,int64_t TO=int64_t WIDE=int64_t
#include "everyday/scan.cuh"

constexpr int GROUP = THREADS / 2, WORDS = sizeof(WIDE) / 4;

// Each 32 bits of a total share a word with a flag, so no fence is needed. It starts as zeros.
struct Post {
    volatile uint64_t words[WORDS];

    __device__ void send(WIDE total) {
        uint bits[WORDS];
        memcpy(bits, &total, sizeof(WIDE));
        for (int i = 0; i < WORDS; i++) words[i] = 1ull << 32 | bits[i];
    }
    __device__ WIDE receive() const {
        uint bits[WORDS];
        for (bool whole = false; !whole;) {
            whole = true;
            for (int i = 0; i < WORDS; i++) {
                uint64_t word = words[i];
                bits[i] = word, whole &= word >> 32;
            }
        }
        WIDE total;
        memcpy(&total, bits, sizeof(WIDE));
        return total;
    }
};

// Each row has a post for each of its tiles, and then one for each whole group.
KERNEL void __launch_bounds__(THREADS, BLOCKS)
    scan_in_one_pass(const FROM* x, uint64_t* posts, TO* out, int64_t length, int tiles) {
    SHARED WIDE tile[SLOT(TILE)], tails[2 * THREADS], of_warps[THREADS / 32];
    int me = threadIdx.x, part = blockIdx.x % tiles, group = part / GROUP;
    int64_t row = blockIdx.x / tiles, first = row * length + (int64_t)part * TILE;
    int count = min((int64_t)TILE, (row + 1) * length - first);
    Post *of_tiles = (Post*)posts + row * (tiles + tiles / GROUP), *of_groups = of_tiles + tiles;
    scan_tile(x + first, count, TILE, tile, tails);
    WIDE total = tile[SLOT(count - 1)], carry = NOTHING;
    if (me == THREADS - 1) of_tiles[part].send(total);
    __syncwarp();

    if (me < part % GROUP) carry = of_tiles[group * GROUP + me].receive();
    for (int earlier = me - GROUP; me >= GROUP && earlier < group; earlier += GROUP)
        carry += of_groups[earlier].receive();
    for (int mask = 16; mask; mask /= 2) carry += __shfl_xor_sync(~0u, carry, mask);
    if (me % 32 == 0) of_warps[me / 32] = carry;
    if (me < GROUP && part % GROUP == GROUP - 1) {
        asm volatile("bar.sync 1, %0;" ::"n"(GROUP) : "memory");
        for (int warp = 0; warp < GROUP / 32; warp++) total += of_warps[warp];
        if (me == 0) of_groups[group].send(total);
    }
    __syncthreads();
    carry = NOTHING;
    for (WIDE sum : of_warps) carry += sum;
    store_tile(out + first, count, carry, tile);
}
