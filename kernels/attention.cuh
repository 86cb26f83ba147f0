// Finding a token's keys and values in the paged cache, which is [pages, KV heads, PAGE, head size].
#pragma once
#include "runs.cuh"

#define PAGE 64

// The row of the tables for a token that is not padding.
DEVICE GLOBAL const int* table_of(int token, GLOBAL const int* tables, int pages, GLOBAL const int* starts) {
    int sequence = starts ? 0 : token;
    while (starts && starts[sequence + 1] <= token) sequence++;
    return tables + (int64_t)sequence * pages;
}

DEVICE int64_t slot_of(GLOBAL const int* table, int position, int kv_head, int kv_heads, int size) {
    return (((int64_t)table[position / PAGE] * kv_heads + kv_head) * PAGE + position % PAGE) * size;
}

DEVICE int first_seen(int position, int window) { return window ? max(position - window + 1, 0) : 0; }
