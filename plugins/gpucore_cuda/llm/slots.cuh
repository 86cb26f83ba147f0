// What the two kernels that take a few tokens through their experts share.
//
// A token has a slot for each of its `top_k` experts, in the order of their ranks, and after those one for the shared
// expert, if there is one. The routed experts' weights are of the type FORMAT0, and the shared one's of FORMAT1.
// No kernel writes down the choice: each block makes it again from the logits, which is quicker than a launch.
#pragma once
#define FORMAT2 FORMAT0
#define TOKENS 1 // of a block
#define CLUSTER 1
#include "matrices.cuh"
#include "matvec.cuh"
#include "top_k.cuh"

// What lies between the two kernels for one token: each slot's values, with zeros up to a whole slab.
struct Hidden {
    int top_k, inner, shared_inner;

    METHOD int slabs(bool shared) const { return ceil_div(shared ? shared_inner : inner, SLAB); }
    METHOD int start(int slot) const { return slot * slabs(false) * SLAB; }
    METHOD int size() const { return start(top_k) + slabs(true) * SLAB; }
};

// Which of a team's partial sums are one row's.
struct Sums {
    int first, count;

    METHOD Sums early() const { return {ahead_of_time(first), ahead_of_time(count)}; }
    METHOD float total(const float2* partials) const { return add_up(partials + first, count); }
};

// Some strips of one matrix, whose tiles are dealt in equal stretches to a team of warps.
struct Stretches {
    int across, tiles, each;

    METHOD Stretches(int strips, int across, int team)
        : across(across), tiles(strips * across), each(quotient(tiles + team - 1, team)) {}

    METHOD int first(int member) const { return member * each; }
    METHOD int count(int member) const { return min(each, tiles - first(member)); }
    METHOD int strip(int member) const { return quotient(first(member), across); }
    METHOD int column(int member) const { return first(member) - strip(member) * across; }

    // The team's `partials` are [strip + member][STRIP]: no two pieces of work have the same such sum.
    METHOD float* place(float2* partials, int member) const {
        return (float*)(partials + (strip(member) + member) * STRIP) + Totals::place();
    }
    METHOD Sums sums(int row) const {
        int tile = row / STRIP * across, member = quotient(tile, each);
        return {row + member * STRIP, quotient(tile + across - 1, each) + 1 - member};
    }
};

// Opens a warp's ring, whose source may not be known yet.
DEVICE Ring<true> open_ring(int count, int bytes, uint8_t* memory, int ring_bytes) {
    SHARED uint64_t barriers[MAX_WORKERS][MAX_DEPTH];
    int depth = min(quotient(ring_bytes, bytes), MAX_DEPTH);
    Ring<true> ring{nullptr, count, bytes, memory, depth, uniform(shared_address(barriers[warp_index()]))};
    if (count > 0) ring.open();
    return ring;
}
