"""Portable kernel source, shipped as the data package `gpucore_kernels`."""
