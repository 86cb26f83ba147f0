// gpucore/ops/transformer/with_previous.py defines the result. A thread has one column of one token.
#include "sequences.cuh"

KERNEL void with_previous(const float* x, const float* carried, int width, float* state, SEQUENCES_PARAMETERS,
                          float* out) {
    Sequences pass = SEQUENCES;
    int64_t token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    int sequence = starts ? 0 : token;
    while (starts && sequence < sequences && starts[sequence + 1] <= token) sequence++;
    Run run = {-1, 0, 0};
    if (sequence < sequences) run = pass.run(sequence);

    float previous = run.holds(token) && token > run.first ? carried[(token - 1) * width + column] : 0;
    if (run.holds(token) && token == run.first) {
        // One thread reads a sequence's state and then saves all of its own, since they may be in the same slot.
        int64_t source = pass.source(sequence);
        if (source >= 0) previous = state[source * width + column];
        for (int64_t each = run.first; each < run.end; each++) {
            int64_t target = pass.target(each);
            if (target >= 0) state[target * width + column] = carried[each * width + column];
        }
    }
    out[2 * token * width + column] = x[token * width + column];
    out[(2 * token + 1) * width + column] = previous;
}
