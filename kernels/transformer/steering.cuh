// One row's part of a `Steering`, which gpucore/ops/transformer/steer.py defines.
#pragma once

// A kernel takes its `arguments` as these parameters.
#define STEERING_PARAMETERS                                                                                            \
    OPTIONAL const uint *masks, int mask_count, OPTIONAL const int *mask_of, OPTIONAL const int *starts,               \
        OPTIONAL const int *biased, OPTIONAL const float *biases, int bias_count, float banned
#define STEERING_OF(row, vocabulary)                                                                                   \
    {masks + (int64_t)min(max(mask_of[row], 0), mask_count) * ((vocabulary + 31) / 32),                                \
     biased,                                                                                                           \
     biases,                                                                                                           \
     mask_of[row] >= 0 && mask_of[row] < mask_count,                                                                   \
     max(starts[row], 0),                                                                                              \
     min(starts[row + 1], bias_count),                                                                                 \
     banned}

struct Steering {
    const uint* mask;
    const int* ids;
    const float* biases;
    bool masked;
    int start, end; // of its biases
    float banned;

    __device__ bool allows(int id) const { return !masked || mask[id / 32] >> id % 32 & 1; }

    __device__ float bias(int id) const {
        int first = start;
        for (int last = end; first < last;) { // a binary search
            int middle = first + (last - first) / 2;
            if (ids[middle] < id)
                first = middle + 1;
            else
                last = middle;
        }
        return first < end && ids[first] == id ? biases[first] : 0;
    }
};
