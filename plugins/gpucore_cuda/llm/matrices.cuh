// Up to three prepared weights side by side, of the types FORMAT0, FORMAT1 and FORMAT2, shared out among blocks.
#pragma once
#include "tiles.cuh"

// Calls `function<F>(...)` with the type of matrix `which`. Each distinct type is compiled once.
#define WITH_FORMAT(which, function, ...)                                                                              \
    (!SAME<FORMAT1, FORMAT0> && (which == 1 || (which == 2 && SAME<FORMAT2, FORMAT1>))                                 \
         ? function<FORMAT1>(__VA_ARGS__)                                                                              \
     : !SAME<FORMAT2, FORMAT0> && !SAME<FORMAT2, FORMAT1> && which == 2 ? function<FORMAT2>(__VA_ARGS__)               \
                                                                        : function<FORMAT0>(__VA_ARGS__))

struct Matrix {
    const uint8_t* tiles;
    int which, rows, first_column, inputs;

    METHOD int tile_bytes() const { return which == 0 ? FORMAT0::BYTES : which == 1 ? FORMAT1::BYTES : FORMAT2::BYTES; }
    METHOD int tile_slabs() const { return which == 0 ? FORMAT0::SLABS : which == 1 ? FORMAT1::SLABS : FORMAT2::SLABS; }
    METHOD int strips() const { return ceil_div(rows, STRIP); }
    METHOD int across() const { return ceil_div(inputs, SLAB) >> (tile_slabs() - 1); }
    METHOD int64_t offset(int strip, int column) const { return (int64_t)(strip * across() + column) * tile_bytes(); }
    METHOD const uint8_t* tile(int strip, int column) const { return tiles + offset(strip, column); }
    METHOD const float* row_scales() const { return (const float*)tile(strips(), 0); }
};

// A block's share: `strips` strips of one matrix, and with gating the same strips of `up`, which has the same type.
struct Share {
    Matrix matrix, up;
    int first_strip;

    METHOD Share(const uint8_t* const (&tiles)[3], const int (&rows)[3], int inputs, int block, int strips) {
        matrix = {tiles[0], 0, rows[0], 0, inputs}, up = {tiles[1], 0, rows[1], rows[0], inputs};
        first_strip = block * strips;
        UNROLL for (int next = 1; next < 3; next++) {
            if (first_strip < matrix.strips()) break;
            first_strip -= ceil_div(matrix.strips(), strips) * strips;
            matrix = {tiles[next], next, rows[next], matrix.first_column + matrix.rows, inputs};
        }
    }
};
