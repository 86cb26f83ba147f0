// The tokens that a product takes together, and for a stack of experts whose matrix it takes.
#pragma once

typedef struct {
    int expert;
    int top, end; // the first of the tokens, and the one after the last
} Group;

DEVICE void store_group(GLOBAL int* table, int index, int expert, int top, int end) {
    table[3 * index] = expert, table[3 * index + 1] = top, table[3 * index + 2] = end;
}

// With no table, the tokens are simply cut into groups of `size`.
DEVICE Group group_at(GLOBAL const int* table, int index, int size, int tokens) {
    Group group;
    group.expert = table ? table[3 * index] : 0;
    group.top = table ? table[3 * index + 1] : index * size;
    group.end = table ? table[3 * index + 2] : tokens;
    return group;
}
