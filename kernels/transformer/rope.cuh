// What both kinds of attention do with a query or a key, a pair of elements at a time: an RMS norm, and rope.
#pragma once

// Rope turns the first `turned` pairs of a head, which may be none. The pairs after those are neighbours.
typedef struct {
    GLOBAL const float* frequencies;
    int turned, interleaved;
    float magnitude;
} Rope;

// Where in its head a pair lies.
DEVICE int2 elements_of(Rope rope, int pair) {
    return rope.interleaved || pair >= rope.turned ? make_int2(2 * pair, 2 * pair + 1)
                                                   : make_int2(pair, pair + rope.turned);
}

// Elements `a` and `b` of that pair, times their weights in `norm` if there is one, and turned.
DEVICE float2 turn_pair(Rope rope, int pair, int position, GLOBAL const float* norm, float a, float b) {
    int2 at = elements_of(rope, pair);
    if (norm) a *= norm[at.x], b *= norm[at.y];
    if (pair >= rope.turned) return make_float2(a, b);
    float angle = position * rope.frequencies[pair], c = cosf(angle) * rope.magnitude, s = sinf(angle) * rope.magnitude;
    return make_float2(a * c - b * s, a * s + b * c);
}
