// A causal convolution of TAPS taps, with a thread for each channel of each token.
// If GATED, a row of x holds b, c and u, and the result is c * (convolution(b * u) + bias). Otherwise it is SiLU of the
// convolution of the row's first channels.
// variants: TAPS=3 GATED=1
// variants: TAPS=4 GATED=0
#include "sequences.cuh"

// Copies the history that each sequence starts from, which has `size` values.
KERNEL void fetch_history(const float* history, const int* sources, int slots, int size, float* before) {
    int64_t sequence = blockIdx.x, source = sources[sequence];
    int index = blockIdx.y * blockDim.x + threadIdx.x;
    if (index >= size) return;
    before[sequence * size + index] = source >= 0 && source < slots ? history[source * size + index] : 0;
}

// Without `before`, each sequence has one token, so one thread both reads and writes a channel's history.
KERNEL void convolve(const float* x, int width, const float* taps, OPTIONAL const float* bias, int channels,
                     float* history, OPTIONAL const float* before, SEQUENCES_PARAMETERS, float* out) {
    Sequences pass = SEQUENCES;
    int token = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x, sequence = pass.sequence_of(token);
    if (channel >= channels) return;
    out += (int64_t)token * channels + channel;
    if (sequence < 0) {
        *out = 0;
        return;
    }
    int64_t first = pass.run(sequence).first, source = before ? sequence : pass.source(sequence);
    int64_t target = pass.target(token);
    const float* past = before ? before : history;

    float inputs[TAPS], sum = bias ? bias[channel] : 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        int64_t at = token - (TAPS - 1) + tap, index = at * width + channel;
        if (at < first)
            inputs[tap] = source < 0 ? 0 : past[((source + 1) * (TAPS - 1) + at - first) * channels + channel];
        else
            inputs[tap] = !pass.real(at) ? 0 : GATED ? x[index] * x[index + 2 * channels] : x[index];
        sum += taps[tap * channels + channel] * inputs[tap];
    }
    *out = GATED ? x[(int64_t)token * width + channels + channel] * sum : sum / (1 + expf(-sum));
#pragma unroll
    for (int tap = 1; tap < TAPS; tap++)
        if (target >= 0) history[(target * (TAPS - 1) + tap - 1) * channels + channel] = inputs[tap];
}
