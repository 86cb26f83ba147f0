"""Kernels: their source, signatures, binaries and launches."""
