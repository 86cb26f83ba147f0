// A matrix as a GGUF file stores it, into the layout of tiles.cuh. A block takes a strip, and a warp a tile at a time.
// targets: sm_75+
// variants: FORMAT=Q4_K TILE_BYTES=2304 BLOCK_BYTES=144 BFLOAT=0
// variants: FORMAT=FLOAT16 TILE_BYTES=4096 BLOCK_BYTES=2 BFLOAT=1
#include "tiles.cuh"

using F = FORMAT;
static_assert(F::BYTES == TILE_BYTES, "layout.py and tiles.cuh must agree");
constexpr int BLOCK = !F::QUANTIZED ? 1 : F::FACTOR_BITS ? 256 : 32;

// Field `i`, where each `run` of bytes gives all its lowest fields, then the next.
DEVICE int bits(const uint8_t* packed, int width, int run, int i) {
    int each = 8 / width;
    return packed[i / (run * each) * run + i % run] >> (i / run % each * width) & ((1 << width) - 1);
}

DEVICE int code(const uint8_t* block, int i) {
    const uint8_t* after_scales = block + 2 * F::TERMS;
    if (SAME<F, Q8_0>) return after_scales[i] ^ 0x80;
    if (SAME<F, MXFP4>) return bits(block + 1, 4, 16, i);
    if (SAME<F, Q5_0> || SAME<F, Q5_1>) return bits(after_scales + 4, 4, 16, i) | bits(after_scales, 1, 1, i) << 4;
    if (SAME<F, Q2_K>) return bits(block + 16, 2, 32, i);
    if (SAME<F, Q3_K>) return bits(block + 32, 2, 32, i) | bits(block, 1, 32, i) << 2;
    if (SAME<F, Q4_K>) return bits(block + 16, 4, 32, i);
    if (SAME<F, Q5_K>) return bits(block + 48, 4, 32, i) | bits(block + 16, 1, 32, i) << 4;
    if (SAME<F, Q6_K>) return bits(block, 4, 64, i) | bits(block + 128, 2, 32, i) << 4;
    return bits(SAME<F, IQ4_XS> ? block + 8 : after_scales, 4, 16, i);
}

// What `group` multiplies the scale (term 0) or the addend by, plus FACTOR_ZERO.
DEVICE int factor(const uint8_t* block, int group, int term) {
    if (!F::FACTOR_BITS) return 1;
    if (F::INDEXED) return 2 * indexed_at(F::Book::BOOK, (const ushort*)block, 2 * group / F::GROUPS).factor + 1;
    if (SAME<F, Q2_K>) return block[group] >> 4 * term & 15;
    if (SAME<F, Q3_K>) return bits(block + 96, 4, 8, group) | bits(block + 104, 2, 4, group) << 4;
    if (SAME<F, Q6_K>) return block[192 + group] ^ 0x80;
    if (SAME<F, IQ4_XS>) return bits(block + 4, 4, 1, group) | bits(block + 2, 2, 1, group) << 4;
    int own = block[4 + 4 * term + group % 4];
    return group < 4 ? own & 63 : own >> 6 << 4 | (block[8 + group] >> 4 * term & 15);
}

// A block's scale or addend; for a float type, its one value.
DEVICE float term_of(const uint8_t* block, int term) {
    if (F::BITS == 32) return *(const float*)block;
    if (F::INDEXED) return block_scale(F::Book::BOOK, (const ushort*)block);
    if (F::EXPONENTS) return ldexpf(1, *block - 128); // half of what it says, since the levels are doubled
    if (BFLOAT) return bf16_to_float(*(const ushort*)block);
    const uint8_t* at = block + (SAME<F, Q2_K> ? 80 : SAME<F, Q3_K> ? 108 : SAME<F, Q6_K> ? 208 : 0) + 2 * term;
    float value = half_to_float(at[0] | at[1] << 8);
    return term && F::FACTOR_BITS ? -value : value;
}

// The most that float16 must hold for a block.
DEVICE float largest_in(const uint8_t* block) {
    int most = 1;
    for (int group = 0; group < BLOCK / 32 * F::GROUPS; group++)
        most = max(most, abs(factor(block, group, 0) - F::FACTOR_ZERO));
    float largest = fmaxf(fabsf(term_of(block, 0)) * most, F::HAS_ADDEND ? fabsf(term_of(block, 1)) : 0);
    return largest <= FLT_MAX ? largest : 0;
}

// Undoes `fields`, for one stream.
template <int TRACK> DEVICE void put_field(uint* words, int first_bit, int width, int stream, uint value) {
    int word = first_bit / TRACK, at = first_bit % TRACK;
    words[word] |= (value << at & ((1 << TRACK) - 1)) << TRACK * stream;
    if (at + width > TRACK) words[word + 1] |= value >> (TRACK - at) << TRACK * stream;
}

// Makes a run's words as codebook.cuh lays them out, and gives the extras that they have no room for.
template <class Book> DEVICE uint repack_indexed(const uint8_t* block, int run, uint* words) {
    constexpr int EACH = Book::INDICES / 2; // indices of 16 weights
    uint extras = 0, signs = 0;
    UNROLL for (int second = 0; second < 2; second++) {
        Indexed some = indexed_at(Book::BOOK, (const ushort*)block, 2 * run + second);
        words[second * EACH / 4] |= some.low << second * EACH % 4 * 8;
        extras |= some.factor << second * 16 / Book::GROUP * Book::FACTOR_BITS;
        UNROLL for (int i = 0; i < EACH; i++) extras |= high_part(some, i)
                                                        << (Book::HIGH_AT + (second * EACH + i) * Book::HIGH_BITS);
        UNROLL for (int i = 0; i < 16; i++) signs |=
            (some.signs >> i & 1) << (4 * Book::sign_nibble(i / 4 % 2, byte_of(i)) + 2 * second + i / 8);
    }
    if constexpr (Book::IQ1) return extras | (signs & ((1 << Book::SIGN_BITS) - 1)) << Book::SIGNS_AT;
    if (Book::SPARE_BITS) {
        UNROLL for (int shift = 4; shift < 32; shift *= 2) signs ^= signs << shift; // which clears the last nibble
        signs |= extras << 28;
    }
    words[Book::WORDS - 1] = signs;
    return extras >> Book::SPARE_BITS;
}

// The words and factors of one of a block's runs of 32 weights.
template <class F>
DEVICE void repack_run(const uint8_t* block, int run, int slab, int side, uint* words, uint* factors) {
    if constexpr (F::INDEXED) {
        uint extras = repack_indexed<typename F::Book>(block, run, words);
        UNROLL for (int at = 0; at < F::RUN_FACTOR_BITS; at += 16) put_field<16>(
            factors, slab * F::RUN_FACTOR_BITS + at, min(F::RUN_FACTOR_BITS - at, 16), side, (ushort)(extras >> at));
        return;
    }
    UNROLL for (int i = 0; i < 32; i++) {
        uint value = code(block, run * 32 + i);
        if (F::TABLE)
            words[i / 8] |= value << ((i & 4) + byte_of(i)) * 4;
        else
            put_field<8>(words, i / 4 * F::BITS, F::BITS, byte_of(i), value);
    }
    for (int term = 0; term < F::TERMS; term++) {
        for (int group = 0; F::FACTOR_BITS && group < F::GROUPS; group++)
            put_field<16>(factors, F::factor_at(slab, group, term), F::FACTOR_BITS, side,
                          factor(block, run * F::GROUPS + group, term));
    }
}

KERNEL void MAX_THREADS(512) repack(const uint8_t* stored, int rows, int inputs, uint8_t* tiles) {
    SHARED float gains[STRIP];
    int lane = lane_index(), warp = warp_index(), across = ceil_div(inputs, SLAB * F::SLABS);
    // Null for the padding, which becomes zeros.
    auto block_at = [&](int row, int input) {
        int64_t whole = blockIdx.x * STRIP + row;
        return whole < rows && input < inputs ? stored + (whole * (inputs / BLOCK) + input / BLOCK) * BLOCK_BYTES : 0;
    };

    float largest = 0;
    for (int input = lane * BLOCK; block_at(warp, input); input += 32 * BLOCK)
        largest = fmaxf(largest, largest_in(block_at(warp, input)));
    Headroom room(F::BITS == 16 && !BFLOAT ? 0x1p14f : warp_max(largest));
    float* row_scales = (float*)(tiles + (int64_t)gridDim.x * across * F::BYTES);
    if (!lane)
        gains[warp] = room.gain, row_scales[blockIdx.x * STRIP + warp] = room.inverse * (F::QUANTIZED ? 0x1p24f : 1);
    __syncthreads();

    for (int column = warp; column < across; column += STRIP) {
        uint8_t* tile = tiles + ((int64_t)blockIdx.x * across + column) * F::BYTES;
        uint factors[3] = {};
#pragma unroll 1
        for (int run = 0; run < 2 * F::SLABS; run++) {
            int slab = run / 2, side = run % 2, row = lane / 4 + 8 * side;
            int first = (column * F::SLABS + slab) * SLAB + lane % 4 * 32;
            uint words[F::BITS] = {};
            const uint8_t* block = block_at(row, first);
            if constexpr (F::QUANTIZED) {
                if (block) repack_run<F>(block, (uint)first % BLOCK / 32, slab, side, words, factors);
            } else {
                UNROLL for (int i = 0; i < 32; i++) {
                    float value = block && first + i < inputs ? term_of(block + i * BLOCK_BYTES, 0) * gains[row] : 0;
                    words[i * F::BITS / 32] |=
                        F::BITS == 32 ? __float_as_uint(value) : float_to_half(value) << i % 2 * 16;
                }
            }
            UNROLL for (int j = 0; j < F::BITS; j++) * (uint*)(tile + F::word_at(slab, lane, 2 * j + side)) = words[j];
            for (int term = 0; term < F::TERMS * F::QUANTIZED; term++) {
                float scale = block ? term_of(block, term) * gains[row] : 0;
                if (F::EXPONENTS)
                    tile[F::scale_at(lane, term) + side] = __float_as_uint(scale) >> 23;
                else if (!slab && lane % (32 / F::SCALE_PAIRS) == 0)
                    ((ushort*)(tile + F::scale_at(lane, term)))[side] = float_to_half(scale);
            }
        }
        uint8_t* first = tile + F::FACTORS_AT;
        UNROLL for (int i = 0; i < F::FACTOR_BYTES / 2; i++)((uint*)first)[32 * i + lane] = factors[i];
        if (F::FACTOR_BYTES == 3) ((ushort*)(first + 128))[lane] = __byte_perm(factors[1], 0, 0x20);
    }
}
