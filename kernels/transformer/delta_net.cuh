// The parts of a delta net's input, and its gates. It needs KEY_HEADS, KEY_SIZE, HEADS, VALUE_SIZE and TILED.
#pragma once
#include "sequences.cuh"

// Where each part starts in a row. The first three are the convolution's channels.
#define KEYS_AT (KEY_HEADS * KEY_SIZE)
#define VALUES_AT (2 * KEYS_AT)
#define CHANNELS (VALUES_AT + HEADS * VALUE_SIZE)
#define GATES_AT CHANNELS
#define BETAS_AT (GATES_AT + HEADS * VALUE_SIZE)
#define ALPHAS_AT (BETAS_AT + HEADS)
#define INPUTS (ALPHAS_AT + HEADS)

DEVICE int key_head_of(int head) { return TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS); }

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// What brings a vector with this sum of squares to unit length.
DEVICE float unit_scale(float squares) { return rsqrtf(squares + 1e-6f); }
