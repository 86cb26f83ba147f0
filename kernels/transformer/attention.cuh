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

DEVICE int64_t slot_of(Place place, int position, int kv_head, int kv_heads, int size) {
    int64_t page = min(max(place.table[position / PAGE], 0), place.cache_pages - 1);
    return ((page * kv_heads + kv_head) * PAGE + position % PAGE) * size;
}

DEVICE int first_seen(int position, int window) { return window ? max(position - window + 1, 0) : 0; }
