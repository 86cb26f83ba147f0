// Rounds a row to int8, for search.
#pragma once
#include "search.cuh"

// The next bfloat16 at or above a positive value, as a float.
DEVICE float round_up(float value) { return __uint_as_float((__float_as_uint(value) + 0xffff) & 0xffff0000u); }

DEVICE int code_stride(int width) { return (width + 15) & -16; }

DEVICE float group_dot(GLOBAL const float* a, GLOBAL const float* b, int width, LOCAL float* scratch) {
    float sum = 0;
    for (int i = threadIdx.x % GROUP; i < width; i += GROUP) sum = fmaf(a[i], b[i], sum);
    return group_sum(sum, GROUP, scratch);
}

typedef struct {
    float step;     // what one unit of a code is worth
    float squares;  // of y
    float coded;    // the length of step * codes
    float residual; // the length of y - step * codes
} Rounded;

// GROUP threads write y = x - share * centre as codes, padded with zeros. Spare groups give a width of 0.
DEVICE Rounded quantize(GLOBAL const float* x, GLOBAL const float* centre, float share, int width, GLOBAL int8_t* codes,
                        LOCAL float* scratch) {
    float peak = TINY, squares = 0, coded = 0, residual = 0;
    for (int i = threadIdx.x % GROUP; i < width; i += GROUP) peak = fmaxf(peak, fabsf(fmaf(-share, centre[i], x[i])));
    Rounded rounded;
    rounded.step = round_up(group_max(peak, GROUP, scratch) / 127);
    for (int i = threadIdx.x % GROUP; i < code_stride(width); i += GROUP) {
        float y = i < width ? fmaf(-share, centre[i], x[i]) : 0;
        float code = rintf(y / rounded.step), near = code * rounded.step;
        codes[i] = (int8_t)code;
        squares += y * y, coded += near * near, residual += (y - near) * (y - near);
    }
    rounded.squares = group_sum(squares, GROUP, scratch);
    rounded.coded = safe_length(group_sum(coded, GROUP, scratch));
    rounded.residual = safe_length(group_sum(residual, GROUP, scratch));
    return rounded;
}
