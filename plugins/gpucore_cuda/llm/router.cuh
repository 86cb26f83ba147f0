// The matrix of a router, whose logits keep float32's accuracy: a rounded one could send a token to another expert.
#pragma once
#include "warp.cuh"

// A shared expert's gate is one more row, with that expert's norm and no bias.
struct Router {
    const float4 *weight, *norm;
    float epsilon;
    const float* biases;
    int count, vectors; // experts, and float4s in a row
    const float4 *gate, *gate_norm;
    float gate_epsilon;

    METHOD int rows() const { return count + (gate != nullptr); }
    METHOD bool is_gate(int i) const { return gate && i >= count; }
    // Past the last row, it repeats one.
    METHOD const float4* row(int i) const { return is_gate(i) ? gate : weight + min(i, count - 1) * vectors; }
    METHOD float bias(int i) const { return biases && i < count ? biases[i] : 0; }
    METHOD float rms(int i, float squares) const {
        if (!(is_gate(i) ? gate_norm : norm)) return 1;
        return rsqrtf(__fdividef(squares, 4 * vectors) + (is_gate(i) ? gate_epsilon : epsilon));
    }
};
