"""Comparing a sharded index with a single one, and reaching its actors' processes."""

import os

import numpy as np
import psutil
import ray


def tied_vectors(rows, seed=0):
    """Small whole numbers, so that many scores are equal."""
    return np.random.default_rng(seed).integers(-1, 2, (rows, 12)).astype(np.float32)


def assert_same(sharded, single, queries, **options):
    for ours, theirs in zip(sharded.search(queries, **options), single.search(queries, **options), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert len(sharded) == len(single) and np.array_equal(sharded.ids, single.ids)


def process_of(index, shard):
    return psutil.Process(ray.get(index._group.actors[shard].__ray_call__.remote(lambda _: os.getpid())))


def kill(index, shard):
    process_of(index, shard).kill()
