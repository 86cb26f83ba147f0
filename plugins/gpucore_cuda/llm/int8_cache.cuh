// An int8 cache, as `KVCache` describes it: making a head's codes, and turning codes into float16 for the tensor cores.
#pragma once
#include "heads.cuh"

// A warp's head in the order of its elements, whichever of them rope pairs. A lane has every 32nd.
struct OrderedHead {
    static constexpr int COUNT = ROOM / 32;
    float at[COUNT];

    // `scratch` is the warp's own ROOM floats of shared memory.
    METHOD OrderedHead(const Head& head, float* scratch) {
        __syncwarp();
        head.write<ROOM>(scratch);
        __syncwarp();
        UNROLL for (int i = 0; i < COUNT; i++) at[i] = scratch[32 * i + lane_index()];
    }

    METHOD void hadamard() {
        constexpr int RUN = SIZE & -SIZE;
        UNROLL for (int apart = 1; apart < min(RUN, 32); apart *= 2) {
            float sign = lane_index() & apart ? -1 : 1;
            for (float& x : at) x = fmaf(sign, x, shuffle_xor(x, apart));
        }
        UNROLL for (int apart = 1; apart < RUN / 32; apart *= 2) {
            UNROLL for (int i = 0; i < COUNT; i++) {
                if (i & apart) continue;
                float a = at[i], b = at[i | apart];
                at[i] = a + b, at[i | apart] = a - b;
            }
        }
        for (float& x : at) x *= 1 / sqrtf(RUN);
    }

    template <int WIDTH = SIZE> METHOD void write(half* to) const {
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (Head::among(i, WIDTH)) store(to, 32 * i + lane_index(), at[i]);
        }
    }

    // Writes the codes, and gives their scale.
    METHOD float quantize(int8_t* to) const {
        float largest = fabsf(at[0]);
        for (float x : at) largest = fmaxf(largest, fabsf(x));
        float scale = warp_max_magnitude(largest) * (1.0f / 127), gain = __fdividef(1, fmaxf(scale, 1e-37f));
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (Head::among(i, SIZE)) to[32 * i + lane_index()] = __float2int_rn(at[i] * gain);
        }
        return scale;
    }
};

// Codes are widened to this part of themselves, so that what multiplies them is as large as the head's elements.
constexpr float CODE_UNIT = 1.0f / 128;

// Bytes LOW and HIGH of four codes as a pair, in CODE_UNITs. Each goes into the mantissa of 8, with 128 added.
template <int LOW, int HIGH> DEVICE uint widened(uint codes) {
    constexpr uint EIGHTS = 0x48484848, NINE = 0x4880;
    return pair_subtract(__byte_perm(codes ^ 0x80808080, EIGHTS, 0x4040 | HIGH << 8 | LOW), twice(NINE));
}

// Fills shared memory with codes in CODE_UNITs, as `copy_rows` does from a float16 cache, in two stages. `copy` puts 16
// codes where their float16 belong. Once those are there, the same thread makes that of them, in `widen`.
template <int ROWS, int THREADS, int PANEL> struct WidenedRows {
    static constexpr int PANELS = ROOM / 64, AT_ONCE = THREADS / (4 * PANELS), PIECES = ceil_div(ROWS, AT_ONCE);
    static_assert(AT_ONCE % 8 == 0, "the swizzle repeats every eight rows");
    int row, column, start; // of this thread's first piece; its others lie AT_ONCE rows apart

    // Eight threads take two rows of one panel, which spares them bank conflicts.
    METHOD WidenedRows() {
        int thread = threadIdx.x % THREADS;
        row = thread / (8 * PANELS) * 2 + thread / 4 % 2, column = thread / 8 % PANELS * 4 + thread % 4;
        start = swizzled(row, 2 * column, PANEL);
    }
    METHOD bool has(int i) const { return ROWS % AT_ONCE == 0 || row + i * AT_ONCE < ROWS; }

    METHOD void copy(uint8_t* to, const int8_t* codes) const {
        const uint4* from = (const uint4*)(codes + row * SIZE) + column;
        bool exists = SIZE == ROOM || column < SIZE / 16;
        UNROLL for (int i = 0; i < PIECES && has(i); i++)
            copy_piece(to + start + i * AT_ONCE * 128, from + i * AT_ONCE * SIZE / 16, exists);
        commit_rows();
    }

    METHOD void widen(uint8_t* rows) const {
        auto eight = [](uint a, uint b) {
            return uint4{widened<0, 1>(a), widened<2, 3>(a), widened<0, 1>(b), widened<2, 3>(b)};
        };
        uint4 *first = (uint4*)(rows + start), *second = (uint4*)(rows + (start ^ 16)), codes[PIECES];
        UNROLL for (int i = 0; i < PIECES && has(i); i++) codes[i] = first[i * AT_ONCE * 8];
        UNROLL for (int i = 0; i < PIECES && has(i); i++) {
            first[i * AT_ONCE * 8] = eight(codes[i].x, codes[i].y);
            second[i * AT_ONCE * 8] = eight(codes[i].z, codes[i].w);
        }
    }
};
