// Biases and bans logits, a thread for each.
#include "steering.cuh"

KERNEL void steer_logits(const float* logits, int rows, int vocabulary, STEERING_PARAMETERS, float* out) {
    int64_t at = thread_index();
    if (at >= (int64_t)rows * vocabulary) return;
    int row = at / vocabulary, id = at % vocabulary;
    Steering steering = STEERING_OF(row, vocabulary);
    out[at] = steering.allows(id) ? logits[at] + steering.bias(id) : banned;
}
