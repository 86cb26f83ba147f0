// The activations of `linear` and of experts. This is their one numbering: Python reads it too, as `ops.ACTIVATIONS`.
#pragma once

enum { IDENTITY, SILU, GELU_TANH, GELU, RELU, TANH, CLAMPED_SWIGLU }; // the last is only for experts

#define SWIGLU_SLOPE 1.702f
#define SWIGLU_LIMIT 7.0f
