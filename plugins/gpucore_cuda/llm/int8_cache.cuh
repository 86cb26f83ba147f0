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

// Fills shared memory as `copy_rows` does from a float16 cache, in two stages. `copy` puts 16 codes and their scale
// where their 32 bytes of float16 belong. Once those are there, the same thread makes that of them, in `widen`.
template <int ROWS, int THREADS, int PANEL> struct WidenedRows {
    // Eight threads take two rows of one panel, which spares them bank conflicts. That is `visit(row, piece, at)`.
    template <class Visit> static METHOD void each(Visit visit) {
        constexpr int PANELS = ROOM / 64, AT_ONCE = THREADS / (4 * PANELS);
        static_assert(AT_ONCE % 8 == 0, "the swizzle repeats every eight rows");
        int thread = threadIdx.x % THREADS, piece = thread / 8 % PANELS * 4 + thread % 4;
        int first = thread / (8 * PANELS) * 2 + thread / 4 % 2;
        UNROLL for (int down = 0; down < ROWS; down += AT_ONCE) {
            if (ROWS % AT_ONCE && first + down >= ROWS) break;
            visit(first + down, piece, swizzled(first, 2 * piece, PANEL) + down * 128);
        }
    }

    // The scales lie two floats apart.
    static METHOD void copy(uint8_t* to, const int8_t* codes, const float* scales, int filled) {
        each([&](int row, int piece, int at) {
            bool exists = row < filled && (SIZE == ROOM || piece < SIZE / 16);
            copy_piece(to + at, (const uint4*)(codes + row * SIZE) + piece, exists);
            copy_piece(to + (at ^ 16), scales + 2 * row, exists);
        });
        commit_rows();
    }

    static METHOD void widen(uint8_t* rows) {
        each([&](int, int, int at) {
            uint4 *first = (uint4*)(rows + at), *second = (uint4*)(rows + (at ^ 16)), codes = *first;
            float scale = __uint_as_float(second->x) * (1 / CODE_UNIT);
            uint factor = pair_of(scale, scale);
            auto low = [&](uint four) { return pair_multiply(widened<0, 1>(four), factor); };
            auto high = [&](uint four) { return pair_multiply(widened<2, 3>(four), factor); };
            *first = {low(codes.x), high(codes.x), low(codes.y), high(codes.y)};
            *second = {low(codes.z), high(codes.z), low(codes.w), high(codes.w)};
        });
    }
};
