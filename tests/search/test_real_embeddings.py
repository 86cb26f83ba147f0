from functools import cache

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder
from gpucore.search import Index
from support.encoder_models import paragraphs
from support.neighbours import assert_exact


@cache
def embedded(name):
    try:
        with Embedder.load(name) as embedder:
            return embedder.encode(paragraphs())
    except gpucore.FileFormat as error:
        pytest.skip(f"needs to download {name}: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_paragraphs_get_numpy_s_neighbours(device, name, metric):
    vectors, queries = np.split(np.random.default_rng(0).permutation(embedded(name)), [-100])
    index = Index(vectors, metric, device)
    for some, k in [(queries[0], 10), (queries, 1), (queries, 10), (queries, 100)]:
        assert_exact(index.search(some, k), vectors, some, metric, k)
