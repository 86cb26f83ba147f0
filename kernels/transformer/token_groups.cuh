// The tokens that a product takes together, and for a stack of experts whose matrix it takes.
#pragma once

typedef struct {
    int expert;
    int top, end; // the first of the tokens, and the one after the last
    int source;   // the row of x that holds the first
} Group;

DEVICE void store_group(GLOBAL int* table, int index, int expert, int top, int end) {
    table[3 * index] = expert, table[3 * index + 1] = top, table[3 * index + 2] = end;
}

// With no table, the tokens are simply cut into groups of `size`. With `top_k`, the table has only an expert's id for
// each group, which is one token, and so many groups in a row share their row of x.
// The stack at hand has so many `experts`, from `first` on. A group that names another is empty.
DEVICE Group group_at(GLOBAL const int* table, int first, int experts, int top_k, int index, int size, int tokens) {
    Group group = {0, index * size, tokens, index * size};
    if (top_k) {
        group.expert = (uint)table[index] - first, group.source = (uint)index / top_k, group.end = index + 1;
    } else if (table) {
        group.expert = table[3 * index] - first, group.end = table[3 * index + 2];
        group.top = group.source = table[3 * index + 1];
    }
    if ((uint)group.expert >= (uint)experts) group.end = 0;
    return group;
}
