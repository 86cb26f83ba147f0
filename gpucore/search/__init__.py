"""Exact nearest-neighbour search."""

from gpucore.search.index import Index

__all__ = ["Index"]
