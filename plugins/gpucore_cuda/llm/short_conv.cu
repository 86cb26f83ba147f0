// `short_conv` for the next token of each sequence. A thread has four channels, and fetches their history early (PDL).
// targets: sm_75+
// variants: TAPS=3
#include "window.cuh"

KERNEL void short_conv_step(const float* x, EARLY const float* taps, OPTIONAL const float* bias, int channels,
                            EARLY float* history, EARLY const int* positions, int pages, int tokens,
                            OPTIONAL EARLY const int* starts, int sequences, EARLY const int* sources,
                            EARLY const int* targets, int slots, float* out) {
    release_next_kernel();
    Sequences pass = SEQUENCES;
    int64_t token = blockIdx.x;
    int channel = 4 * (blockIdx.y * blockDim.x + threadIdx.x), target = pass.target(token);
    if (channel >= channels) return;
    bool real = pass.real(token);
    Window window;
    window.load_taps(taps + channel, channels);
    window.load(history + channel, channels, real ? pass.source(token) : -1);

    await_previous_kernel();
    x += token * 3 * channels + channel;
    float4 input = load_vector(x) * load_vector(x + 2 * channels), gate = load_vector(x + channels);
    float4 mixed = window.mix(input) + (bias ? load_vector(bias + channel) : zero_vector());
    *(float4*)(out + token * channels + channel) = real ? gate * mixed : zero_vector();
    window.push(input);
    if (target >= 0) window.save(history + channel, channels, target);
}
