"""Writes the typed tree as OpenCL C or CUDA C++, for toolchains that take text."""
