// Merges pairs of lists that are each in order, and keeps the first k. Each thread places one element by a binary
// search of the other list. On the way a label of b becomes ids[label], or first + label.
// variants: T=float,half,bf16
#include "ranking.cuh"

typedef struct {
    GLOBAL const T* values;
    GLOBAL const int64_t* labels;
    GLOBAL const int64_t* ids;
    int64_t length, first, id_count;
} List;

DEVICE int64_t label_at(List list, int64_t i) {
    int64_t label = list.labels[i];
    if (label >= 0)
        label = list.ids ? list.ids[min(label, list.id_count - 1)] : (int64_t)((uint64_t)list.first + label);
    return label < 0 ? -1 : label;
}

// How many of a list's elements rank above `bits`, or at it with a label below `label`, or equal if it `wins_ties`.
DEVICE int64_t count_ahead(List list, uint bits, int64_t label, bool wins_ties) {
    int64_t low = 0, high = list.length;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        uint theirs = rank_bits(load(list.values, middle), list.labels[middle]);
        if (theirs > bits || (theirs == bits && label_at(list, middle) - wins_ties < label))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// A pair's lists start `spacing` of their own lengths after those of the pair before.
KERNEL void merge_topk(GLOBAL const T* a, GLOBAL const int64_t* a_labels, int64_t a_length, GLOBAL const T* b,
                       GLOBAL const int64_t* b_labels, int64_t b_length, int64_t pairs, int spacing, int64_t first,
                       OPTIONAL GLOBAL const int64_t* ids, int64_t id_count, int64_t k, GLOBAL T* values,
                       GLOBAL int64_t* labels) {
    int64_t pair = thread_index() / (a_length + b_length), i = thread_index() % (a_length + b_length);
    if (pair >= pairs) return;
    List left = {a + pair * spacing * a_length, a_labels + pair * spacing * a_length, 0, a_length, 0, 0};
    List right = {b + pair * spacing * b_length, b_labels + pair * spacing * b_length, ids, b_length, first, id_count};
    bool in_right = i >= a_length; // which loses a full tie
    List own = in_right ? right : left;
    if (in_right) i -= a_length;

    float value = load(own.values, i);
    int64_t label = label_at(own, i);
    int64_t place = i + count_ahead(in_right ? left : right, rank_bits(value, label), label, in_right);
    if (place < k) store(values, pair * k + place, value), labels[pair * k + place] = label;
}
