// Finding a token's keys and values in the paged cache, which is [pages, KV heads, PAGE, head size].
#pragma once
#include "dequantize.cuh"

#define PAGE 64

// Where a token stands. Padding is at position -1, and its table must not be read.
typedef struct {
    GLOBAL const int* table;
    int position, cache_pages;
} Place;

DEVICE Place place_of(int token, int cache_pages, GLOBAL const int* positions, GLOBAL const int* tables, int sequences,
                      int pages, GLOBAL const int* starts) {
    int sequence = starts ? -1 : token, position = positions[token];
    while (starts && sequence < sequences && starts[sequence + 1] <= token) sequence++;
    bool padding = sequence < 0 || sequence >= sequences || position < 0 || position / PAGE >= pages;
    Place place = {tables + (padding ? 0 : (int64_t)sequence * pages), padding ? -1 : position, cache_pages};
    return place;
}

// The number of a head in the cache.
DEVICE int64_t slot_of(Place place, int position, int kv_head, int kv_heads) {
    int64_t page = min(max(place.table[position / PAGE], 0), place.cache_pages - 1);
    return (page * kv_heads + kv_head) * PAGE + position % PAGE;
}

// Vector `number` of a cached key or value, as `vec_at` reads it. In an int8 cache it still lacks its scale.
DEVICE Vec16 cached_vec(int int8, Bytes heads, int64_t slot, int number, int size, int ragged) {
    if (!int8) return vec_at(FLOAT16, heads + slot * size * 2, number * VEC, size, ragged);
    Bytes codes = heads + slot * size + number * VEC;
    if (ragged) {
        float some[VEC];
#pragma unroll
        for (int i = 0; i < VEC; i++) some[i] = number * VEC + i < size ? (int8_t)codes[i] : 0;
        return vec_from(some);
    }
    uint4 c = *(GLOBAL const uint4*)codes;
    uint signs = 0x80808080u;
    return vec_of_codes(make_uint4(c.x ^ signs, c.y ^ signs, c.z ^ signs, c.w ^ signs), 8, 1, 128);
}

DEVICE int first_seen(int position, int window) { return window ? max(position - window + 1, 0) : 0; }
