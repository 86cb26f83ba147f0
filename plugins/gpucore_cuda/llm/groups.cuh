// How many tokens are grouped by expert. A pair is a token and one of its experts, and pairs are numbered as `ids` is.
//
// An expert's pairs make groups of up to TOKENS. Each is staged as one tile of tokens, and gets neighbouring rows in
// the products. Their order is left to chance, since a pair's products are the same bits wherever it lies.
#pragma once
#include "warp.cuh"

struct __align__(16) Group {
    int expert, pairs; // a group with no pairs is spare
    int first_staged, first_row;
};

// Of one pair.
struct __align__(16) Place {
    int row;          // -1 if its id names no expert
    int first_staged; // its group's
    int index, tile;  // among how many tokens it is staged
};

// An expert's last group takes a smaller tile if it can. wgmma.cuh has no shape below 32.
constexpr int SMALLEST_TILE = TOKENS < 32 ? TOKENS : 32;
DEVICE int tile_for(int pairs) {
    return pairs <= SMALLEST_TILE ? SMALLEST_TILE : pairs <= TOKENS / 2 ? TOKENS / 2 : TOKENS;
}
