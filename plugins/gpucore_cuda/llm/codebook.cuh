// How tiles hold the IQ1, IQ2 and IQ3 types, and how a lane looks up their weights in shared memory.
//
// A lane's words for a run of 32 weights are the low bytes of its indices, and then its signs, unless it is IQ1.
// The signs of the run's eight `e` are bit `e` of each nibble. Where an even number of those is set, seven nibbles say
// it all, as a Gray code, and the last is spare. What remains are the run's extras: its factors, the high bits of its
// indices, and the signs of IQ1. They start in any spare nibble, and go on where other types have their factors.
#pragma once
#include "codebooks.cuh"
#include "warp.cuh"

#ifndef CODEBOOKS
#define CODEBOOKS 0 // for kernels of the other types
#endif
__device__ const uint ALL_ENTRIES[] = {CODEBOOKS};

// Any bitwise function of three words in one instruction. FUNCTION is its formula over these constants. Given plain
// operators, the compiler moves masks across shifts, and the loop over tiles grows by a quarter.
constexpr int FIRST = 0xf0, SECOND = 0xcc, THIRD = 0xaa;
template <int FUNCTION> DEVICE uint logic(uint a, uint b, uint c) {
    asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(FUNCTION));
    return a;
}

template <int BOOK_, int INDEX_BITS, int SIGN_BITS_, int GROUP_, int FACTOR_BITS_, int ZERO_> struct Codebook {
    static constexpr int BOOK = BOOK_, SIGN_BITS = SIGN_BITS_, GROUP = GROUP_, FACTOR_BITS = FACTOR_BITS_, ZERO = ZERO_;
    static constexpr int ENTRIES = 1 << INDEX_BITS, HIGH_BITS = INDEX_BITS - 8, INDICES = BOOK >= BOOK_IQ3_XXS ? 8 : 4;
    static constexpr bool IQ1 = BOOK <= BOOK_IQ1_M;
    static constexpr int WORDS = INDICES / 4 + !IQ1, SPARE_BITS = SIGN_BITS == 28 ? 4 : 0;
    // Among the extras.
    static constexpr int HIGH_AT = 32 / GROUP * FACTOR_BITS, SIGNS_AT = HIGH_AT + INDICES * HIGH_BITS;
    static constexpr int EXTRA_BITS = SIGNS_AT + IQ1 * SIGN_BITS;
#ifdef TABLE_WORDS
    static constexpr int COPIES = TABLE_WORDS / ENTRIES;
#else
    static constexpr int COPIES = 1;
#endif

    // An entry of four weights has their levels plus ZERO. One of eight has a nibble for each, as `prmt` takes them.
    static METHOD uint* entries() {
        SHARED uint table[ENTRIES * COPIES];
        return table;
    }

    // The whole block calls this, and then synchronises.
    static METHOD void load() {
        static_assert(sizeof(ALL_ENTRIES) >= 4 * ENTRIES, "this type needs CODEBOOKS");
        for (int i = threadIdx.x; i < ENTRIES; i += blockDim.x) {
            uint entry = ALL_ENTRIES[first_entry(BOOK) + i], swapped = (entry ^ entry >> 12) & 0xf0f0;
            entry = INDICES == 8 ? __byte_perm(entry, 0, 0x3120) + ZERO * 0x01010101 : entry ^ swapped * 0x1001;
            if (COPIES < 4)
                entries()[i] = entry;
            else
                UNROLL for (int copy = 0; copy < COPIES; copy += 4) *
                    (uint4*)(entries() + i * COPIES + (copy + 4 * i) % COPIES) = {entry, entry, entry, entry};
        }
    }

    // The nibble that has the sign of one of eight weights, whose level `levels` gives in this byte of this quad.
    static METHOD int sign_nibble(int quad, int byte) { return INDICES == 8 ? 2 * byte + quad : 4 * quad + byte; }

    // The levels plus ZERO of a run's weights 4 * quad + {0, 2, 1, 3}. `extra(at, width)` gives some of its extras.
    template <class Extra> static METHOD uint levels(const uint (&words)[WORDS], int quad, Extra extra) {
        int eight = quad / 2, index = INDICES == 8 ? quad : eight;
        uint signs = words[WORDS - 1];
        if (SPARE_BITS) signs = logic<(FIRST & SECOND) ^ THIRD>(signs, 0x0fffffff, signs << 4);
        if (IQ1) signs = extra(SIGNS_AT, SIGN_BITS) * (SIGN_BITS == 1 ? ~0u : 0x11111111);

        // One dot product picks the low byte, and makes an address of it.
        uint high = HIGH_BITS ? extra(HIGH_AT + index * HIGH_BITS, HIGH_BITS) : 0;
        uint offset =
            __dp4a(words[index / 4], 4u * COPIES << index % 4 * 8, high * 1024 * COPIES + threadIdx.x % COPIES * 4);
        uint entry = *(const uint*)((const uint8_t*)entries() + offset);

        if (INDICES == 8) {
            uint negative = permute(signs << (7 - eight - quad % 2 * 4), 0, 0xba98); // each byte's top bit fills it
            return entry - 2 * logic<FIRST & SECOND & THIRD>(entry, negative, (ZERO - 1) * 0x01010101);
        }
        // Three levels with a clear sign, and three with a set one. As in `levels` of tiles.cuh, threadIdx.y is zero.
        uint clear = (IQ1 ? 0x191109 : 0x6b5948) + threadIdx.y, set = IQ1 ? 0x170f07 : 0x152738;
        uint nibbles =
            logic<(FIRST & SECOND) | THIRD>(eight < 3 ? signs << (2 - eight) : signs >> 1, 0x44444444, entry);
        return permute(clear, set, nibbles >> quad % 2 * 16);
    }
};

// For the other types.
struct NoCodebook {
    static constexpr int BOOK = 0, ZERO = 0, EXTRA_BITS = 0, SPARE_BITS = 0;
    static METHOD void load() {}
};
