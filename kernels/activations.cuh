// The activations of `linear`. This is their one numbering: Python reads it too, as `ops.ACTIVATIONS`.
#pragma once

enum { IDENTITY, SILU, GELU_TANH, GELU, RELU, TANH };
