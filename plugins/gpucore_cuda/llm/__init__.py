"""Tuned kernels for decoders, on cards with tensor cores. docs/internals/cuda.md describes the method."""
