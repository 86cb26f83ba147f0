// The layout of a prepared weight, and how a warp reads it.
//
// A matrix is cut into strips of 16 rows, and a strip into slabs of 128 inputs. A tile is one slab, or two where the
// type has blocks of 256. Tiles follow each other along a strip, and after the last strip comes a float for each row.
//
// Lane 4g + t owns inputs 32t to 32t + 31 of rows g and g + 8 of a slab: whole groups, so it needs few scales. A dot
// product does not mind the order of its terms, so activations are permuted to match. A tile holds, in this order:
//   codes    for each slab and lane, 2 * BITS words, alternately of the two rows. The four bytes of a word carry the
//            bits of inputs 0, 2, 1 and 3 of every four, so that one mask yields four int8, and another a float16 pair.
//   factors  the small integers by which a group multiplies its block's scale and addend, a row to each half of a word
//   scales   a float16 pair for the two rows; then one of addends, if the type has them. MXFP4's are powers of two,
//            and take a byte each: a float's exponent.
//
// codebook.cuh says what the codes and factors are in IQ1, IQ2 and IQ3.
//
// A code in a pair is a subnormal float16, code * 2^-24, so one multiply-add makes two weights. For that, each row's
// scales are moved by a power of two to the top of float16's range, which the row's float undoes.
#pragma once
#include "codebook.cuh"

constexpr int STRIP = 16, SLAB = 128;

enum Table { NO_TABLE, IQ4_TABLE, E2M1_TABLE, CODEBOOK }; // for levels that are not evenly spaced

template <int BITS_, int GROUP = 32, bool HAS_ADDEND_ = false, int FACTOR_BITS_ = 0, Table TABLE_ = NO_TABLE,
          class Book_ = NoCodebook>
struct Format {
    using Book = Book_;
    static constexpr int BITS = BITS_, FACTOR_BITS = FACTOR_BITS_;
    static constexpr Table TABLE = TABLE_;
    static constexpr bool HAS_ADDEND = HAS_ADDEND_, QUANTIZED = BITS <= 8, EXPONENTS = TABLE == E2M1_TABLE;
    static constexpr int SLABS = FACTOR_BITS ? 2 : 1, GROUPS = 32 / GROUP, TERMS = 1 + HAS_ADDEND;
    static constexpr bool INDEXED = TABLE == CODEBOOK;
    static constexpr int ZERO = INDEXED                    ? Book::ZERO
                                : HAS_ADDEND || !QUANTIZED ? 0
                                : EXPONENTS                ? 12
                                : TABLE                    ? 128
                                                           : 1 << (BITS - 1) % 8;
    static constexpr int FACTOR_ZERO = HAS_ADDEND || INDEXED ? 0 : (1 << FACTOR_BITS) / 2;
    static constexpr int RUN_FACTOR_BITS = INDEXED ? Book::EXTRA_BITS - Book::SPARE_BITS : GROUPS * TERMS * FACTOR_BITS;
    static constexpr int FACTOR_BYTES = ceil_div(SLABS * RUN_FACTOR_BITS, 8); // of a lane's row
    static constexpr int SLAB_BYTES = STRIP * SLAB * BITS / 8, FACTORS_AT = SLABS * SLAB_BYTES;
    static constexpr int SCALES_AT = FACTORS_AT + 64 * FACTOR_BYTES, SCALE_PAIRS = FACTOR_BITS ? 8 : 32;
    static constexpr int PAIR_BYTES = EXPONENTS ? 2 : 4;
    static constexpr int BYTES = SCALES_AT + QUANTIZED * TERMS * SCALE_PAIRS * PAIR_BYTES;

    // Lanes load four words at once, and the last two by themselves.
    static METHOD int word_at(int slab, int lane, int word) {
        return slab * SLAB_BYTES + word / 4 * 512 + lane * (word / 4 < BITS / 2 ? 16 : 8) + word % 4 * 4;
    }
    static METHOD int scale_at(int lane, int term) {
        return SCALES_AT + (lane * SCALE_PAIRS / 32 * TERMS + term) * PAIR_BYTES;
    }
    static METHOD constexpr int factor_at(int slab, int group, int term) {
        return ((slab * GROUPS + group) * TERMS + term) * FACTOR_BITS;
    }
};

template <class Book> using WithBook = Format<Book::WORDS, Book::GROUP, false, Book::FACTOR_BITS, CODEBOOK, Book>;

using Q4_0 = Format<4>;
using Q4_1 = Format<4, 32, true>;
using Q5_0 = Format<5>;
using Q5_1 = Format<5, 32, true>;
using Q8_0 = Format<8>;
using Q2_K = Format<2, 16, true, 4>;
using Q3_K = Format<3, 16, false, 6>;
using Q4_K = Format<4, 32, true, 6>;
using Q5_K = Format<5, 32, true, 6>;
using Q6_K = Format<6, 16, false, 8>;
using IQ1_S = WithBook<Codebook<BOOK_IQ1_S, 11, 1, 32, 3, 16>>;
using IQ1_M = WithBook<Codebook<BOOK_IQ1_M, 11, 4, 16, 3, 16>>;
using IQ2_XXS = WithBook<Codebook<BOOK_IQ2_XXS, 8, 28, 32, 4, 64>>;
using IQ2_XS = WithBook<Codebook<BOOK_IQ2_XS, 9, 28, 16, 4, 64>>;
using IQ2_S = WithBook<Codebook<BOOK_IQ2_S, 10, 32, 16, 4, 64>>;
using IQ3_XXS = WithBook<Codebook<BOOK_IQ3_XXS, 8, 28, 32, 4, 64>>;
using IQ3_S = WithBook<Codebook<BOOK_IQ3_S, 9, 32, 32, 4, 16>>;
using IQ4_NL = Format<4, 32, false, 0, IQ4_TABLE>; // each half of a word has four codes, in that order
using IQ4_XS = Format<4, 32, false, 6, IQ4_TABLE>;
using MXFP4 = Format<4, 32, false, 0, E2M1_TABLE>; // its levels are doubled, to be whole
using FLOAT16 = Format<16>;
using FLOAT32 = Format<32>; // a word an input

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Any types with codebooks need them in shared memory. The whole block calls this, and then synchronises.
template <class F> DEVICE void load_codebook() { F::Book::load(); }

// Words as streams of bits side by side, each TRACK wide: a field of every stream, at the bottom of its track.
template <int TRACK> DEVICE uint fields(const uint* words, int first_bit, int width) {
    constexpr uint ONES = ~0u / ((1 << TRACK) - 1);
    uint mask = (1 << width) - 1;
    int word = first_bit / TRACK, at = first_bit % TRACK;
    if (at + width <= TRACK) return words[word] >> at & mask * ONES;
    uint low = (1 << (TRACK - at)) - 1;
    return (words[word] >> at & low * ONES) | (words[word + 1] << (TRACK - at) & (mask ^ low) * ONES);
}

// The levels, plus ZERO, for the four codes in half `which` of `word`. Each half of a table has eight bytes below 128,
// and gives zero for a code whose top bit is set.
template <Table TABLE> DEVICE uint levels(uint word, int which) {
    auto look_up = [](uint64_t bytes, uint codes) {
        // threadIdx.y is zero. Without it, the compiler would move the constant into a register anew for every use.
        return permute((uint)bytes + threadIdx.y, bytes >> 32, codes);
    };
    uint codes = word >> 16 * which, flipped = codes ^ 0x8888;
    if (TABLE == E2M1_TABLE) return look_up(0x181412100f0e0d0c, codes) + look_up(0x00040608090a0b0c, flipped);
    uint negative = look_up(0x0a1623314153687f, codes), positive = look_up(0x7159453526190d01, flipped), sum;
    asm("{.reg .b32 d; sub.u32 d, %1, %2; add.u32 %0, d, 0x80808080;}" : "=r"(sum) : "r"(positive), "r"(negative));
    return sum;
}

DEVICE int byte_of(int input) { return input % 2 * 2 + input / 2 % 2; }

// One lane's part of a slab.
template <class F> struct Fragment {
    uint words[2][F::BITS], factors[3], terms[2];
    int slab;

    METHOD Fragment(const uint8_t* tile, int slab, int lane) : slab(slab) {
        UNROLL for (int j = 0; j < F::BITS; j += 2) {
            const uint8_t* at = tile + F::word_at(slab, lane, 2 * j);
            if (j + 1 < F::BITS) {
                uint4 four = *(const uint4*)at;
                words[0][j] = four.x, words[1][j] = four.y, words[0][j + 1] = four.z, words[1][j + 1] = four.w;
            } else {
                uint2 two = *(const uint2*)at;
                words[0][j] = two.x, words[1][j] = two.y;
            }
        }
        const uint8_t* first = tile + F::FACTORS_AT;
        UNROLL for (int i = 0; i < F::FACTOR_BYTES / 2; i++) factors[i] = ((const uint*)first)[32 * i + lane];
        if (F::FACTOR_BYTES == 3) factors[1] = __byte_perm(((const ushort*)(first + 128))[lane], 0, 0x4140);
        if (F::HAS_ADDEND)
            *(uint2*)terms = *(const uint2*)(tile + F::scale_at(lane, 0));
        else if (F::EXPONENTS)
            terms[0] = *(const ushort*)(tile + F::scale_at(lane, 0));
        else if (F::QUANTIZED)
            terms[0] = *(const uint*)(tile + F::scale_at(lane, 0));
    }

    // The codes of inputs 4 * quad + {0, 2, 1, 3}, a byte each.
    METHOD uint codes(int row, int quad) const {
        if constexpr (F::INDEXED)
            return F::Book::levels(words[row], quad,
                                   [&](int at, int width) { return (ushort)(extras(at, width) >> 16 * row); });
        else if constexpr (F::TABLE != NO_TABLE)
            return levels<F::TABLE>(words[row][quad / 2], quad % 2);
        else
            return fields<8>(words[row], quad * F::BITS, F::BITS);
    }

    // With a codebook: some of those bits, of both rows.
    METHOD uint extras(int at, int width) const {
        constexpr int SPARE = F::Book::SPARE_BITS, SIGNS = F::BITS - 1;
        if (at < SPARE) return __byte_perm(words[0][SIGNS], words[1][SIGNS], 0x7632) >> 12 & twice(15);
        return fields<16>(factors, slab * F::RUN_FACTOR_BITS + at - SPARE, width);
    }

    // Of both rows.
    METHOD uint factor(int group, int term) const {
        if (F::INDEXED) return 2 * extras(group * F::FACTOR_BITS, F::FACTOR_BITS) + twice(1);
        return F::FACTOR_BITS ? fields<16>(factors, F::factor_at(slab, group, term), F::FACTOR_BITS) : twice(1);
    }

    // Inputs 2 * pair and the next as float16: their codes times 2^-24, or for a float type the weights themselves.
    // Upper nibbles stay where they are, `shift` bits up.
    static constexpr bool NIBBLES = F::BITS == 4 && !F::TABLE;
    static METHOD int shift(int pair) { return NIBBLES ? pair / 2 % 2 * 4 : 0; }
    METHOD uint bare(int row, int pair) const {
        if constexpr (F::BITS == 32)
            return pair_of(__uint_as_float(words[row][2 * pair]), __uint_as_float(words[row][2 * pair + 1]));
        else if constexpr (F::BITS == 16)
            return words[row][pair];
        else if constexpr (NIBBLES)
            return words[row][pair / 4] >> pair % 2 * 8 & twice(15 << shift(pair));
        else
            return __byte_perm(codes(row, pair / 2), 0, pair % 2 ? 0x4341 : 0x4240);
    }

    METHOD float power(int row) const { return __uint_as_float(terms[0] << (23 - 8 * row) & 0x7f800000); }

    // A weight is `bare * scale + addend`. Each is a pair, for the two rows.
    METHOD uint scale(int group) const {
        constexpr uint INTEGER = twice(0x6400); // 1024, whose last place is worth one
        if (F::EXPONENTS) return pair_of(power(0), power(1));
        if (!F::FACTOR_BITS) return terms[0];
        return pair_multiply(terms[0], pair_subtract(factor(group, 0) | INTEGER, INTEGER + twice(F::FACTOR_ZERO)));
    }
    METHOD uint addend(int group) const {
        return F::HAS_ADDEND ? pair_multiply(terms[1], factor(group, 1))
                             : pair_multiply(scale(group), twice(0x8000 | F::ZERO));
    }

    METHOD float row_scale(int group, int row) const {
        return F::EXPONENTS ? power(row) : pair_member(scale(group), row);
    }

    // The weights as eight operands for mma.
    METHOD void decode(uint (&a)[32]) const {
        UNROLL for (int i = 0; i < 32; i++) {
            int row = i % 2, pair = i / 2, group = pair * F::GROUPS / 16;
            a[i] = bare(row, pair);
            if constexpr (F::QUANTIZED) {
                uint unshifted =
                    shift(pair) ? pair_multiply(scale(group), twice((15 - shift(pair)) << 10)) : scale(group);
                a[i] = pair_fma(a[i], pair_spread(unshifted, row), pair_spread(addend(group), row));
            }
        }
    }

    // The same weights one by one, with no rounding.
    METHOD float exact(int row, int input) const {
        if constexpr (F::BITS == 32) {
            return __uint_as_float(words[row][input]);
        } else if constexpr (F::BITS == 16) {
            return pair_member(words[row][input / 2], input % 2);
        } else {
            int group = input * F::GROUPS / 32;
            auto term = [&](int which) {
                if (F::EXPONENTS) return power(row);
                return pair_member(terms[which], row) * ((ushort)(factor(group, which) >> 16 * row) - F::FACTOR_ZERO);
            };
            int level = (uint8_t)(codes(row, input / 4) >> 8 * byte_of(input)) - F::ZERO;
            return (term(0) * level + (F::HAS_ADDEND ? term(1) : 0)) * 0x1p-24f;
        }
    }
};
