"""The oracle for search, and data that is hard for it."""

import numpy as np


def true_scores(vectors, queries, metric):
    """In float64, with higher nearer, and what float32 rounding may do to each."""
    x, q = np.asarray(vectors, np.float64), np.atleast_2d(np.asarray(queries, np.float64))
    lengths = np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(x, axis=1))
    if metric == "l2":
        scores = -np.array([np.square(x - each).sum(1) for each in q])
    else:
        scores = q @ x.T / (np.where(lengths == 0, 1, lengths) if metric == "cosine" else 1)
    size = {"l2": -scores, "dot": lengths, "cosine": np.ones_like(scores)}[metric]
    return scores, size * (4 + np.sqrt(x.shape[1])) * 2.0**-23 + 1e-37


def assert_exact(found, vectors, queries, metric, k, ids=None):
    """`found` holds the k nearest of `vectors`, whose ids are `ids`, but for scores within rounding of each other."""
    ids = np.arange(len(vectors)) if ids is None else np.asarray(ids)
    scores, got = map(np.atleast_2d, found)
    scores = -scores if metric == "l2" else scores
    truth, rounding = true_scores(vectors, queries, metric)
    assert (scores.dtype, got.dtype) == (np.float32, np.int64)
    assert scores.shape == got.shape == (len(truth), min(k, len(ids)))
    assert np.isin(got, ids).all()
    assert (np.diff(np.sort(got), axis=1) > 0).all()
    assert ((np.diff(scores) < 0) | ((np.diff(scores) == 0) & (np.diff(got) > 0))).all()

    rows = np.searchsorted(ids, got)
    assert (abs(scores - np.take_along_axis(truth, rows, 1)) <= np.take_along_axis(rounding, rows, 1)).all()
    np.put_along_axis(truth, rows, -np.inf, 1)
    assert (truth - rounding <= scores[:, -1:]).all()


def _clusters(rng, shape):
    return rng.standard_normal((8, shape[1]))[rng.integers(0, 8, shape[0])] + 0.05 * rng.standard_normal(shape)


def _sorted(rng, shape):
    rows = rng.standard_normal(shape)
    return rows[np.argsort(rows @ rows[0])]


def _spiky(rng, shape):
    return rng.standard_cauchy(shape) * (rng.random(shape) < 0.3)


KINDS = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "narrow band": lambda rng, shape: 2 * rng.standard_normal(shape[1]) + rng.standard_normal(shape),
    "far from zero": lambda rng, shape: 1000 + rng.standard_normal(shape),
    "clusters": _clusters,
    "sorted": _sorted,
    "spiky": _spiky,
    "mixed lengths": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.uniform(-6, 6, (shape[0], 1)),
    "few values": lambda rng, shape: rng.standard_normal((5, shape[1]))[rng.integers(0, 5, shape[0])],
    "all alike": lambda rng, shape: rng.standard_normal(shape[1]) + 1e-6 * rng.standard_normal(shape),
}


def make(kind, rows, width, queries, seed=0):
    """Vectors, and queries near the last of them."""
    rng = np.random.default_rng(seed)
    vectors = KINDS[kind](rng, (rows, width))
    near = vectors[-1 - np.arange(queries) % rows] * rng.uniform(0.8, 1.2, (queries, width))
    return vectors.astype(np.float32), near.astype(np.float32)
