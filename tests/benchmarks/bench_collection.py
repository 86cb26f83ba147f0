"""A collection of a million rows: what a filter adds to a search, and whether an upsert slows as the rows grow."""

import itertools
import statistics
import time

import numpy as np
from bench_search import make
from harness import Row, seconds

from gpucore.search import Collection, Index

ROWS, FEW_ROWS, AUTHORS = 1_000_000, 10_000, 50_000
FILTERS = {  # each gives a new one for each turn
    "half the rows": lambda turn: {"half": turn % 2},
    "20 rows": lambda turn: {"author": turn},
    "100 values": lambda turn: {"author": range(turn, turn + 100)},
    "two fields": lambda turn: {"half": turn % 2, "author": range(turn, turn + 10)},
}


def fields(key):
    return {"half": key % 2, "author": key % AUTHORS}


def filled(vectors):
    collection = Collection(vectors.shape[1], device=vectors.device)
    collection.upsert(range(len(vectors)), vectors, map(fields, range(len(vectors))))
    return collection


def check(collection, vectors, query):
    """Against an `Index`, whose own benchmark checks it against float64."""
    index, columns = Index(vectors, device=vectors.device), fields(np.arange(len(vectors)))
    for where in (new(1) for new in FILTERS.values()):
        mask = np.all([np.isin(columns[name], values) for name, values in where.items()], axis=0)
        assert [hit.key for hit in collection.search(query, where=where)] == index.search(query, where=mask)[1].tolist()


def rows(device, peers):
    width = 128 if device.info.kind == "cpu" else 768
    vectors, fresh = make(device, "gaussian", ROWS, width, 1), make(device, "gaussian", 256, width, 2).numpy()
    large, small, query, turns = filled(vectors), filled(vectors[:FEW_ROWS]), fresh[0], itertools.count()
    check(large, vectors, query)
    job, twice = f"Top-10 of a collection of {ROWS:,} × {width}", {"peer": "no filter", "ratio_target": 0.5}

    def search(new=lambda turn: None):
        return lambda: large.search(query, where=new(next(turns)))

    def upsert(collection):
        key = next(turns) * 7919 % len(collection)
        collection.upsert(key, fresh[key % len(fresh)], fields(key))

    def after_upsert(call):
        upsert(large)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    plain, *times = seconds(search(), *map(search, FILTERS.values()), repeat=10)
    for name, taken in zip(FILTERS, times, strict=True):
        yield Row(f"{job}, {name}", "ms", 1e3 * taken, theirs=1e3 * plain, **twice)

    samples = [[after_upsert(call) for call in (search(), *map(search, FILTERS.values()))] for _ in range(40)]
    plain, *times = map(statistics.median, zip(*samples, strict=True))
    for name, taken in zip(FILTERS, times, strict=True):
        yield Row(f"{job}, {name}, just after an upsert", "ms", 1e3 * taken, theirs=1e3 * plain, **twice)

    for _ in samples * (1 + len(FILTERS)):  # so that both have the same small segments
        upsert(small)
    many, few = seconds(lambda: upsert(large), lambda: upsert(small), repeat=50)
    job = f"Replacing one of {ROWS:,} × {width}"
    yield Row(job, "ms", 1e3 * many, peer=f"of {FEW_ROWS:,}", theirs=1e3 * few, ratio_target=0.8)
