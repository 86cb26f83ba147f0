"""Tuned kernels for text encoders: float16 activations on tensor cores, with float32 sums."""
