"""Arithmetic, reductions, sorting and matrix products on any tensor."""
