// Rows of any float or quantised type, as a file stores them, read in vectors of 16 elements.
// A format may be a constant or a variable. gpucore/core/quants.py says what each one's bytes mean.
#pragma once

#define VEC 16

// Python reads these numbers too, by the names of its element types.
// clang-format off
enum { FLOAT32, FLOAT16, BFLOAT16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
       IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S };
// clang-format on

typedef GLOBAL const uint8_t* Bytes;

// A Vec16 is 16 floats, and a Sum gathers products of them. Where threads are scalar, these are loops.
#ifdef HAS_OPENCL_C

typedef opencl_float16 Vec16;
typedef opencl_float8 Sum;

#define GIVE(Type, text, ...)                                                                                          \
    Type made;                                                                                                         \
    asm("%0 = " text : "=C"(made) : __VA_ARGS__);                                                                      \
    return made

DEVICE uint4 sixteen_bytes(Bytes p) { GIVE(uint4, "as_uint4(vload16(0, %1))", "C"(p)); }
DEVICE uint4 sixteen_odd_bytes(Bytes p) { return sixteen_bytes(p); }
DEVICE Vec16 vec_from(const float* values) { GIVE(Vec16, "vload16(0, %1)", "C"(values)); }
DEVICE void spill(Vec16 vec, float* values) { asm("vstore16(%0, 0, %1)" ::"C"(vec), "C"(values)); }
DEVICE Vec16 vec_of_floats(Bytes p) { return vec_from((const float*)p); }
DEVICE Vec16 vec_of_halves(Bytes p) { GIVE(Vec16, "vload_half16(0, (__global const half*)%1)", "C"(p)); }
DEVICE Vec16 vec_of_bfloats(Bytes p) {
    GIVE(Vec16, "as_float16(convert_uint16(vload16(0, %1)) << 16)", "C"((const ushort*)p));
}
DEVICE Vec16 vec_of_codes(uint4 codes, int bits, float scale, float offset) {
    GIVE(Vec16, "convert_float16(as_uchar16(%1)) * %2 - %3", "C"(codes), "C"(scale), "C"(offset));
}
#define BYTE_UNIT 1.0f // what `vec_of_bytes` makes of a 1
DEVICE Vec16 vec_of_bytes(uint4 bytes) { GIVE(Vec16, "convert_float16(as_uchar16(%1))", "C"(bytes)); }
DEVICE Vec16 zero_vec() { return {}; }
DEVICE Vec16 times(Vec16 a, Vec16 b) { GIVE(Vec16, "%1 * %2", "C"(a), "C"(b)); }
DEVICE Vec16 blend(Vec16 a, float a_weight, Vec16 b, float b_weight) {
    GIVE(Vec16, "%1 * %2 + %3 * %4", "C"(a), "C"(a_weight), "C"(b), "C"(b_weight));
}
DEVICE Sum zero_sum() { return {}; }
DEVICE Sum add_products(Sum sum, Vec16 a, Vec16 b) {
    GIVE(Sum, "%2.hi * %3.hi + (%2.lo * %3.lo + %1)", "C"(sum), "C"(a), "C"(b));
}
DEVICE float total_of(Sum s) { return ((s.s0 + s.s4) + (s.s1 + s.s5)) + ((s.s2 + s.s6) + (s.s3 + s.s7)); }

#else

typedef struct {
    float at[VEC];
} Vec16;
typedef float Sum;

#define VEC_WHERE_EACH_IS(value)                                                                                       \
    Vec16 vec;                                                                                                         \
    _Pragma("unroll") for (int i = 0; i < VEC; i++) vec.at[i] = value;                                                 \
    return vec

DEVICE uint word_of(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }

#ifdef HAS_PTX

DEVICE uint permute(uint low, uint high, uint nibbles) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
    return bytes;
}

// From any address, by aligned loads that each hold some of the bytes.
DEVICE uint4 sixteen_bytes(Bytes p) {
    uint shift = (size_t)p & 7, pick = 0x3210 + 0x1111 * (shift & 3);
    GLOBAL const uint2* pairs = (GLOBAL const uint2*)(p - shift);
    uint2 low = pairs[0], middle = pairs[1], high = pairs[shift ? 2 : 1];
    uint a = shift & 4 ? low.y : low.x, b = shift & 4 ? middle.x : low.y, c = shift & 4 ? middle.y : middle.x;
    uint d = shift & 4 ? high.x : middle.y, e = shift & 4 ? high.y : high.x;
    return make_uint4(permute(a, b, pick), permute(b, c, pick), permute(c, d, pick), permute(d, e, pick));
}
DEVICE uint4 sixteen_odd_bytes(Bytes p) { return sixteen_bytes(p); }
// Left to itself, the compiler splits some of these loads into words.
DEVICE void load_words(Bytes p, uint* words, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 4)
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                     : "l"(p + 4 * i));
}
DEVICE Vec16 vec_of_floats(Bytes p) {
    uint words[VEC];
    load_words(p, words, VEC);
    VEC_WHERE_EACH_IS(__uint_as_float(words[i]));
}
DEVICE float half_in(uint word, int which) {
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(word));
    return which ? high : low;
}
DEVICE Vec16 vec_of_halves(Bytes p) {
    uint words[VEC / 2];
    load_words(p, words, VEC / 2);
    VEC_WHERE_EACH_IS(half_in(words[i / 2], i % 2));
}
DEVICE Vec16 vec_of_bfloats(Bytes p) {
    uint words[VEC / 2];
    load_words(p, words, VEC / 2);
    VEC_WHERE_EACH_IS(bf16_to_float(words[i / 2] >> i % 2 * 16));
}

// Converting is slow, so a code goes into the mantissa of 128, or of 32768 if it needs all eight bits.
DEVICE float level(uint codes, int i, int bits, float scale, float offset) {
    if (bits < 8)
        return fmaf(__uint_as_float(permute(codes, 0x43000000, 0x7044 | i << 8)), scale, -128 * scale - offset);
    return fmaf(__uint_as_float(permute(codes, 0x47000000, 0x7404 | i << 4)) - 32768, scale, -offset);
}
// With no scale to apply, it is quickest to read bytes as subnormal halves.
#define BYTE_UNIT (1.0f / (1 << 24))
DEVICE float byte_in(uint word, int i) { return half_in(word >> i % 2 * 8 & 0x00ff00ff, i / 2); }

#else

DEVICE uint word_at(Bytes p) { return ((GLOBAL const ushort*)p)[0] | (uint)((GLOBAL const ushort*)p)[1] << 16; }
DEVICE uint4 sixteen_bytes(Bytes p) { return make_uint4(word_at(p), word_at(p + 4), word_at(p + 8), word_at(p + 12)); }
DEVICE uint odd_word_at(Bytes p) { return p[0] | p[1] << 8 | p[2] << 16 | (uint)p[3] << 24; }
DEVICE uint4 sixteen_odd_bytes(Bytes p) {
    return make_uint4(odd_word_at(p), odd_word_at(p + 4), odd_word_at(p + 8), odd_word_at(p + 12));
}
DEVICE Vec16 vec_of_floats(Bytes p) { VEC_WHERE_EACH_IS(((GLOBAL const float*)p)[i]); }
DEVICE Vec16 vec_of_halves(Bytes p) { VEC_WHERE_EACH_IS(load((GLOBAL const half*)p, i)); }
DEVICE Vec16 vec_of_bfloats(Bytes p) { VEC_WHERE_EACH_IS(load((GLOBAL const bf16*)p, i)); }
DEVICE float level(uint codes, int i, int bits, float scale, float offset) {
    return (codes >> 8 * i & 255) * scale - offset;
}
#define BYTE_UNIT 1.0f
DEVICE float byte_in(uint word, int i) { return word >> 8 * i & 255; }

#endif

DEVICE Vec16 vec_from(const float* values) { VEC_WHERE_EACH_IS(values[i]); }
DEVICE void spill(Vec16 vec, float* values) {
#pragma unroll
    for (int i = 0; i < VEC; i++) values[i] = vec.at[i];
}
DEVICE Vec16 vec_of_codes(uint4 codes, int bits, float scale, float offset) {
    VEC_WHERE_EACH_IS(level(word_of(codes, i / 4), i % 4, bits, scale, offset));
}
DEVICE Vec16 vec_of_bytes(uint4 bytes) { VEC_WHERE_EACH_IS(byte_in(word_of(bytes, i / 4), i % 4)); }
DEVICE Vec16 zero_vec() { VEC_WHERE_EACH_IS(0); }
DEVICE Vec16 times(Vec16 a, Vec16 b) { VEC_WHERE_EACH_IS(a.at[i] * b.at[i]); }
DEVICE Vec16 blend(Vec16 a, float a_weight, Vec16 b, float b_weight) {
    VEC_WHERE_EACH_IS(a.at[i] * a_weight + b.at[i] * b_weight);
}
DEVICE Sum zero_sum() { return 0; }
DEVICE Sum add_products(Sum sum, Vec16 a, Vec16 b) {
#pragma unroll
    for (int i = 0; i < VEC; i++) sum += a.at[i] * b.at[i];
    return sum;
}
DEVICE float total_of(Sum sum) { return sum; }

#endif

DEVICE int block_bytes(int format) {
    switch (format) {
    case FLOAT32:
        return 4;
    case Q4_0:
    case IQ4_NL:
        return 18;
    case MXFP4:
        return 17;
    case Q4_1:
        return 20;
    case Q5_0:
        return 22;
    case Q5_1:
        return 24;
    case Q8_0:
        return 34;
    case Q2_K:
        return 84;
    case Q3_K:
        return 110;
    case Q4_K:
        return 144;
    case Q5_K:
        return 176;
    case Q6_K:
        return 210;
    case IQ4_XS:
        return 136;
#ifdef CODEBOOKS
    case IQ1_S:
        return 50;
    case IQ1_M:
        return 56;
    case IQ2_XXS:
        return 66;
    case IQ2_XS:
        return 74;
    case IQ2_S:
        return 82;
    case IQ3_XXS:
        return 98;
    case IQ3_S:
        return 110;
#endif
    default:
        return 2;
    }
}

// The bytes of so many elements, rounded down to whole blocks.
DEVICE uint bytes_of(int format, uint elements) {
    return (elements >> (format >= Q2_K ? 8 : format >= Q4_0 ? 5 : 0)) * block_bytes(format);
}

// How far apart two vectors are that share their bytes.
DEVICE uint twin_distance(int format) { return format == Q6_K ? 64 : format >= Q2_K && format <= Q5_K ? 32 : 16; }

// 16 elements, each of which is `scale * code - offset`. A code has a byte, of which it uses `bits` bits.
typedef struct {
    uint4 codes;
    int bits;
    float scale, offset;
} Coded;

DEVICE Coded coded(uint4 codes, int bits, float scale, float offset) {
    Coded some = {codes, bits, scale, offset};
    return some;
}
DEVICE Vec16 decoded(Coded some) { return vec_of_codes(some.codes, some.bits, some.scale, some.offset); }

// From each byte, `bits` bits that start at `shift`.
DEVICE uint4 fields(uint4 bytes, int shift, int bits) {
    uint mask = 0x01010101u * ((1 << bits) - 1);
    return make_uint4(bytes.x >> shift & mask, bytes.y >> shift & mask, bytes.z >> shift & mask,
                      bytes.w >> shift & mask);
}
DEVICE uint4 joined(uint4 low, uint4 high, int shift) {
    return make_uint4(low.x | high.x << shift, low.y | high.y << shift, low.z | high.z << shift,
                      low.w | high.w << shift);
}
DEVICE uint bit_a_byte(uint bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }
DEVICE uint4 bits_to_bytes(uint bits) {
    return make_uint4(bit_a_byte(bits), bit_a_byte(bits >> 4), bit_a_byte(bits >> 8), bit_a_byte(bits >> 12));
}

// The levels of MXFP4 for four codes, doubled and plus 128. Three bits give 0, 1, 2, 3, 4, 6, 8 or 12, and one the
// sign.
DEVICE uint fp4_word(uint codes) {
    uint ones = 0x01010101u, past_four = codes & (codes >> 2 & ones) * 3, negative = codes >> 3 & ones;
    uint levels = (codes & 7 * ones) + past_four + 2 * (past_four & past_four >> 1 & ones) + 128 * ones;
    return (levels ^ negative * 255) + negative;
}

// The same for the IQ4 types, from their table.
DEVICE uint uneven_word(int format, uint codes) {
    if (format == MXFP4) return fp4_word(codes);
    uint levels = 0;
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) {
        uint64_t eight = codes >> shift & 8 ? 0xf1d9c5b5a6998d81UL : 0x766a5d4f3f2d1801UL;
        levels |= ((uint)(eight >> 8 * (codes >> shift & 7)) & 255) << shift;
    }
    return levels;
}
DEVICE Coded uneven_coded(int format, uint4 c, float scale) {
    uint4 levels = make_uint4(uneven_word(format, c.x), uneven_word(format, c.y), uneven_word(format, c.z),
                              uneven_word(format, c.w));
    return coded(levels, 8, scale, 128 * scale);
}

DEVICE uint short_at(Bytes p) { return *(GLOBAL const ushort*)p; }
DEVICE float half_at(Bytes p) { return half_to_float(short_at(p)); }

// Q4_K and Q5_K, whose blocks are aligned to 16 bytes.
DEVICE Coded coded_q4_k(Bytes block, uint at, int bits) {
    GLOBAL const uint4* parts = (GLOBAL const uint4*)block;
    uint4 head = parts[0], codes = fields(parts[(bits == 5 ? 3 : 1) + (at >> 6) * 2 + (at >> 4 & 1)], at >> 3 & 4, 4);
    if (bits == 5) codes = joined(codes, fields(parts[1 + (at >> 4 & 1)], at >> 5, 1), 4);
    uint scales = at & 128 ? (head.w & 0x0f0f0f0f) | (head.y >> 2 & 0x30303030) : head.y;
    uint offsets = at & 128 ? (head.w >> 4 & 0x0f0f0f0f) | (head.z >> 2 & 0x30303030) : head.z;
    uint shift = at >> 2 & 24;
    float scale = half_to_float(head.x) * (scales >> shift & 63);
    return coded(codes, bits, scale, half_to_float(head.x >> 16) * (offsets >> shift & 63));
}

// Only a kernel that meets IQ1, IQ2 or IQ3 gets their codebooks, and takes the time to compile this.
#ifdef CODEBOOKS
#include "codebooks.cuh"

CONSTANT uint ENTRIES[] = {CODEBOOKS};

// The levels, plus 64, of weights 4 * quad to 4 * quad + 3.
DEVICE uint looked_up(int book, Indexed some, int quad) {
    int entry = book >= BOOK_IQ3_XXS ? quad : quad / 2;
    uint levels = ENTRIES[first_entry(book) + (some.low >> 8 * entry & 255) + 256 * high_part(some, entry)];
    uint ones = 0x01010101u, places = levels >> quad % 2 * 4 & 3 * ones, signs = bit_a_byte(some.signs >> 4 * quad);
    if (book <= BOOK_IQ1_M) return 8 * places + 57 * ones - 2 * signs;
    if (book <= BOOK_IQ2_S) levels = 17 * places + (places >> 1 & ones) + 8 * ones;
    return levels + 64 * ones - 2 * (levels & signs * 255);
}

DEVICE Coded coded_by_book(int book, GLOBAL const ushort* block, uint group) {
    Indexed some = indexed_at(book, block, group);
    uint4 levels = make_uint4(looked_up(book, some, 0), looked_up(book, some, 1), looked_up(book, some, 2),
                              looked_up(book, some, 3));
    float scale = block_scale(book, block) * (2 * some.factor + 1);
    return coded(levels, 7, scale, 64 * scale);
}
#endif

// Elements `column` to `column + 15` of a quantised row, where `column` is a multiple of 16.
// Addresses come from `column` itself, so that the compiler sees which of them two twins share.
DEVICE Coded coded_at(int format, Bytes row, uint column) {
    Bytes block = row + bytes_of(format, column);
    uint at = column & 255, second = column >> 4 & 1, group = at >> 4;
#ifdef CODEBOOKS
    if (format >= IQ1_S) return coded_by_book(format - IQ1_S, (GLOBAL const ushort*)block, group);
#endif
    switch (format) {
    case Q4_K:
        return coded_q4_k(block, at, 4);
    case Q5_K:
        return coded_q4_k(block, at, 5);
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1: {
        int five = format >= Q5_0, minimum = format == Q4_1 || format == Q5_1;
        Bytes high = block + 2 + 2 * minimum;
        uint4 codes = fields(sixteen_bytes(high + 4 * five), 4 * second, 4);
        if (five) codes = joined(codes, bits_to_bytes(short_at(high + 2 * second)), 4);
        float scale = half_at(block);
        return coded(codes, 5, scale, minimum ? -half_at(block + 2) : (8 << five) * scale);
    }
    case Q8_0: {
        uint4 c = sixteen_bytes(block + 2 + 16 * second);
        uint signs = 0x80808080u;
        float scale = half_at(block);
        return coded(make_uint4(c.x ^ signs, c.y ^ signs, c.z ^ signs, c.w ^ signs), 8, scale, 128 * scale);
    }
    case Q2_K: {
        uint4 codes = fields(sixteen_bytes(block + 16 + (at >> 7) * 32 + 16 * second), at >> 4 & 6, 2);
        uint factors = block[group];
        return coded(codes, 2, half_at(block + 80) * (factors & 15), half_at(block + 82) * (factors >> 4));
    }
    case Q3_K: {
        uint4 low = fields(sixteen_bytes(block + 32 + (at >> 7) * 32 + 16 * second), at >> 4 & 6, 2);
        uint4 high = fields(sixteen_bytes(block + 16 * second), at >> 5, 1);
        int factor = (block[96 + group % 8] >> group / 8 * 4 & 15) | (block[104 + group % 4] >> group / 4 * 2 & 3) << 4;
        float scale = half_at(block + 108) * (factor - 32);
        return coded(joined(low, high, 2), 3, scale, 4 * scale);
    }
    case Q6_K: {
        uint4 low = fields(sixteen_bytes(block + ((column >> 1 & 64) | (column & 48))), at >> 4 & 4, 4);
        uint4 high = fields(sixteen_bytes(block + 128 + ((column >> 2 & 32) | (column & 16))), at >> 4 & 6, 2);
        float scale = half_at(block + 208) * (int8_t)block[192 + group];
        return coded(joined(low, high, 4), 6, scale, 32 * scale);
    }
    case IQ4_NL:
        return uneven_coded(IQ4_NL, fields(sixteen_bytes(block + 2), 4 * second, 4), half_at(block));
    case MXFP4: // its levels are doubled
        return uneven_coded(MXFP4, fields(sixteen_odd_bytes(block + 1), 4 * second, 4),
                            __uint_as_float((uint)block[0] << 23) / 2);
    default: { // IQ4_XS
        uint pair = at >> 5;
        int factor = (block[4 + pair / 2] >> pair % 2 * 4 & 15) | (short_at(block + 2) >> 2 * pair & 3) << 4;
        return uneven_coded(IQ4_XS, fields(sixteen_bytes(block + 8 + 16 * pair), 4 * second, 4),
                            half_at(block) * (factor - 32));
    }
    }
}

// The end of a float row, or any of one that is not aligned.
DEVICE Vec16 ragged_vec(int format, Bytes p, int count) {
    float values[VEC];
#pragma unroll
    for (int i = 0; i < VEC; i++)
        values[i] = i >= count          ? 0
                    : format == FLOAT32 ? ((GLOBAL const float*)p)[i]
                    : format == FLOAT16 ? half_at(p + 2 * i)
                                        : bf16_to_float(short_at(p + 2 * i));
    return vec_from(values);
}

// The same elements of any row. With `ragged`, a float row may have any alignment and width, and is followed by zeros.
DEVICE Vec16 vec_at(int format, Bytes row, uint column, int width, int ragged) {
    if (format > BFLOAT16) return decoded(coded_at(format, row, column));
    Bytes p = row + bytes_of(format, column);
    if (ragged) return ragged_vec(format, p, width - (int)column);
    return format == FLOAT32 ? vec_of_floats(p) : format == FLOAT16 ? vec_of_halves(p) : vec_of_bfloats(p);
}

DEVICE float dot_of(Vec16 a, Vec16 b) { return total_of(add_products(zero_sum(), a, b)); }

// The dot product with `inputs`, whose sum is given. It scales once for all 16, which spares a step for each.
DEVICE float dot_of_coded(Coded some, Vec16 inputs, float sum) {
    return dot_of(vec_of_bytes(some.codes), inputs) * (some.scale * (1 / BYTE_UNIT)) - some.offset * sum;
}
