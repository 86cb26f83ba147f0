"""Exact nearest-neighbour search."""

from gpucore.search.collection import Collection, Hit, Record
from gpucore.search.index import Index

__all__ = ["Collection", "Hit", "Index", "Record"]
