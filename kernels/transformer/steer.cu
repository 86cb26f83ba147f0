// Biases and bans logits, a thread for each. gpucore/ops/transformer/steer.py defines the result.

KERNEL void steer_logits(GLOBAL const float* logits, int rows, int vocabulary, GLOBAL const uint* masks, int mask_count,
                         GLOBAL const int* mask_of, GLOBAL const int* starts, GLOBAL const int* ids,
                         GLOBAL const float* biases, int bias_count, float banned, GLOBAL float* out) {
    int64_t at = thread_index();
    if (at >= (int64_t)rows * vocabulary) return;
    int row = at / vocabulary, id = at % vocabulary;

    int first = max(starts[row], 0), end = min(starts[row + 1], bias_count);
    for (int last = end; first < last;) { // a binary search for `id`
        int middle = first + (last - first) / 2;
        if (ids[middle] < id)
            first = middle + 1;
        else
            last = middle;
    }
    float logit = logits[at] + (first < end && ids[first] == id ? biases[first] : 0);

    int64_t mask = mask_of[row];
    bool masked = mask >= 0 && mask < mask_count;
    out[at] = masked && !(masks[mask * ((vocabulary + 31) / 32) + id / 32] >> id % 32 & 1) ? banned : logit;
}
