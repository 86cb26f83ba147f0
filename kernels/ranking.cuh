// The order of results: the highest value first, NaN last, and a negative label, which pads a list, after that.
#pragma once

DEVICE uint rank_bits(float value, int64_t label) {
    uint bits = __float_as_uint(value == 0 ? 0 : value);
    return label < 0 ? 0 : value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float ranked_value(uint bits) { return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits); }
