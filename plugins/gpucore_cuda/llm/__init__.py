"""Tuned kernels for decoders, on cards with tensor cores. docs/cuda.md describes the method."""
