// The blocks of the IQ1, IQ2 and IQ3 types, as a file stores them. gpucore/core/codebooks.py says what their parts
// mean.
//
// It also gives a kernel CODEBOOKS, a word for each entry. An entry of four weights has a level in each byte. One of
// eight has their places among the levels: the first four in the low nibbles, and the rest in the high ones.
#pragma once

enum { BOOK_IQ1_S, BOOK_IQ1_M, BOOK_IQ2_XXS, BOOK_IQ2_XS, BOOK_IQ2_S, BOOK_IQ3_XXS, BOOK_IQ3_S };

DEVICE int first_entry(int book) {
    return book <= BOOK_IQ1_M     ? 0
           : book == BOOK_IQ2_XXS ? 2048
           : book == BOOK_IQ2_XS  ? 2304
           : book == BOOK_IQ2_S   ? 2816
           : book == BOOK_IQ3_XXS ? 3840
                                  : 4096;
}

// The parts of 16 weights: two entries or four.
typedef struct {
    uint low;  // a byte of each index
    uint high; // the rest of each, in so many bits. Those above mean nothing.
    int high_bits;
    uint signs; // a bit for each weight
    uint factor;
} Indexed;

DEVICE Indexed indexed(uint low, uint high, int high_bits, uint signs, uint factor) {
    Indexed some = {low, high, high_bits, signs, factor};
    return some;
}
DEVICE uint high_part(Indexed some, int entry) {
    return some.high >> entry * some.high_bits & ((1 << some.high_bits) - 1);
}

// Sixteen signs from two fields of seven.
DEVICE uint with_parity(uint first, uint second) {
    first &= 127, second &= 127;
    return first | (__popc(first) & 1) << 7 | second << 8 | (__popc(second) & 1) << 15;
}

// Of a block's weights from 16 * `at` on.
DEVICE Indexed indexed_at(int book, GLOBAL const ushort* block, uint at) {
    uint run = at / 2, second = at % 2;
    switch (book) {
    case BOOK_IQ1_S: {
        uint rest = block[17 + run];
        return indexed(block[1 + at], rest >> 6 * second, 3, (rest >> 15) * 0xffff, rest >> 12 & 7);
    }
    case BOOK_IQ1_M: {
        uint nibbles = block[16 + run] >> 8 * second;
        uint signs = (nibbles >> 3 & 1) * 0xff | (nibbles >> 7 & 1) * 0xff00;
        return indexed(block[at], (nibbles & 7) | (nibbles >> 1 & 0x38), 3, signs,
                       block[24 + at / 4] >> at % 4 * 3 & 7);
    }
    case BOOK_IQ2_XS: {
        uint a = block[1 + 2 * at], b = block[2 + 2 * at];
        return indexed((a & 255) | (b & 255) << 8, (a >> 8 & 1) | (b >> 7 & 2), 1, with_parity(a >> 9, b >> 9),
                       block[33 + at / 4] >> at % 4 * 4 & 15);
    }
    case BOOK_IQ2_S:
        return indexed(block[1 + at], block[33 + at / 4] >> at % 4 * 4, 2, block[17 + at],
                       block[37 + at / 4] >> at % 4 * 4 & 15);
    case BOOK_IQ3_S:
        return indexed(block[1 + 2 * at] | (uint)block[2 + 2 * at] << 16, block[33 + at / 4] >> at % 4 * 4, 1,
                       block[37 + at], block[53 + run / 4] >> run % 4 * 4 & 15);
    default: { // the two XXS types, in which a word has the signs and the factor of 32 weights
        int wide = book == BOOK_IQ2_XXS, word = wide ? 3 + 4 * run : 33 + 2 * run;
        uint low = wide ? block[1 + 4 * run + second] : block[1 + 2 * at] | (uint)block[2 + 2 * at] << 16;
        uint rest = block[word] | (uint)block[word + 1] << 16, sevens = rest >> 14 * second;
        return indexed(low, 0, 0, with_parity(sevens, sevens >> 7), rest >> 28);
    }
    }
}

// With the type's unit. IQ1_M has a nibble of it at the top of each of its last four numbers.
DEVICE float block_scale(int book, GLOBAL const ushort* block) {
    uint bits = block[0];
    if (book == BOOK_IQ1_M)
        bits = block[24] >> 12 | (block[25] >> 8 & 0xf0) | (block[26] >> 4 & 0xf00) | (block[27] & 0xf000);
    return half_to_float(bits) * (book == BOOK_IQ3_S ? 1 : book == BOOK_IQ3_XXS ? 0.25f : 0.125f);
}
