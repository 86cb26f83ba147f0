"""Every registered op against its definition, and search, which is built from them."""

import numpy as np
import pytest

import gpucore
from gpucore import Device, ops, registry

registry.register_ops(ops.table)


@pytest.mark.parametrize("name", sorted(ops.table))
def test_the_op_matches_its_definition(device: Device, name: str, request: pytest.FixtureRequest) -> None:
    report = ops.table[name].check(device)
    request.node.user_properties += [("op call", outcome.status) for outcome in report.outcomes]
    assert not report.having("failed"), str(report)
    if not report.having("passed"):
        pytest.skip(f"unsupported: {report}")


def test_search_finds_numpys_neighbours(device: Device) -> None:
    from gpucore.search import Index

    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((1003, 37), np.float32), rng.standard_normal((5, 37), np.float32)
    try:
        scores, ids = Index(vectors, metric="dot", device=device).search(queries, k=7)
    except gpucore.FeatureNotSupported as error:
        pytest.skip(f"unsupported: {error.message}")
    exact = queries.astype(np.float64) @ vectors.T
    np.testing.assert_array_equal(ids, np.argsort(-exact)[:, :7])
    np.testing.assert_allclose(scores, np.take_along_axis(exact, ids, 1), rtol=1e-5, equal_nan=False)
