// Joining the parts of a softmax whose keys were shared out (flash-decoding). A part's record is a head's weighted sum
// of WIDTH elements of the values, then its largest score and its sum of weights.
#pragma once
#include "heads.cuh"

DEVICE constexpr int record_floats(int width) { return width + 4; }

struct Partial {
    float4 sum;
    float top, mass;
};

// Four elements of one head, from `count` records that lie `stride` apart.
template <int WIDTH, int AT_ONCE> DEVICE Partial merge(const float* records, int stride, int element, int count) {
    Partial all{{}, NO_SCORE, 0};
    for (int first = 0; first < count; first += AT_ONCE) {
        float4 sums[AT_ONCE];
        float2 marks[AT_ONCE];
        float top = all.top;
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float* record = records + min(first + i, count - 1) * stride;
            sums[i] = *(const float4*)(record + element), marks[i] = *(const float2*)(record + WIDTH);
            top = fmaxf(top, marks[i].x);
        }
        float decay = exp2_fast(all.top - top);
        all = {all.sum * decay, top, all.mass * decay};
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            float weight = first + i < count ? exp2_fast(marks[i].x - top) : 0;
            all.sum = all.sum + sums[i] * weight, all.mass += marks[i].y * weight;
        }
    }
    return all;
}

// Counts arrivals in memory that nobody has cleared. A count carries a mark that no float32 or float16 result has.
struct Arrivals {
    static constexpr uint64_t MARK = 0x7fd57e3bfff7ull;
    uint64_t* word;

    METHOD void open(uint64_t seen) const {
        if (seen >> 16 != MARK) atomicCAS(word, seen, MARK << 16);
    }
    METHOD bool arrive_last(int expected) const {
        uint64_t before;
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
        if ((ushort)before + 1 < expected) return false;
        *word = 0;
        return true;
    }
};
