"""`gpucore demo`"""

import timeit

import click
import numpy as np

from gpucore.cli.common import device_option, example, json_option, print_json
from gpucore.core.device import pool_of
from gpucore.core.dtypes import Array
from gpucore.core.errors import ValidationFailed
from gpucore.registry import explain, pick
from gpucore.search import Index

_WIDTH, _K = 384, 10
_ROUNDING = 2e-6  # between float32 cosines that are summed in different orders


@click.command(
    "demo",
    short_help="Check the install by running a search on the best device.",
    epilog=example("gpucore demo", "gpucore demo --device cpu"),
)
@click.option("--rows", type=click.IntRange(_K), default=200_000, show_default=True, help="Random vectors to search.")
@device_option
@json_option
def command(rows: int, device: str | None, as_json: bool) -> None:
    """Pick a device and say why, search random vectors on it, and check the result against NumPy."""
    picked, verdicts = pick(device), explain(device)
    if not as_json:
        click.echo(f"{verdicts}\n\nSearching {rows:,} vectors of width {_WIDTH} on {picked.id} ({picked.name}).")
    pool_of(picked).require(6 * rows * _WIDTH, "the demo")
    rng = np.random.default_rng(0)
    vectors, query = rng.standard_normal((rows, _WIDTH), np.float32), rng.standard_normal(_WIDTH, np.float32)
    index = Index(vectors, "cosine", picked)
    ours = min(timeit.repeat(lambda: index.search(query, _K), number=1, repeat=20))

    vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]
    theirs = min(timeit.repeat(lambda: _by_numpy(vectors, query), number=1, repeat=5))
    (scores, ids), (cosines, nearest) = index.search(query, _K), _by_numpy(vectors, query)
    if len(set(ids)) != _K or not np.allclose([scores, cosines[ids]], cosines[nearest], rtol=0, atol=_ROUNDING):
        raise ValidationFailed(f"{picked.id} found {ids}, but NumPy {nearest}; `gpucore doctor` may say why")

    if as_json:
        report = {"device": picked.id, "rows": rows, "ids": ids.tolist(), "seconds": ours, "numpy_seconds": theirs}
        print_json(report | {"verdicts": [verdict.as_dict() for verdict in verdicts]})
        return
    click.echo(f"The {_K} nearest by cosine match NumPy's: {' '.join(map(str, ids))}")
    click.echo(f"gpucore {1e3 * ours:8.3f} ms\nNumPy   {1e3 * theirs:8.3f} ms, {theirs / ours:.1f} times as long")


def _by_numpy(unit_vectors: Array, query: Array) -> tuple[Array, Array]:
    """Every cosine, and the rows with the highest."""
    cosines = unit_vectors @ (query / np.linalg.norm(query))
    top = np.argpartition(cosines, -_K)[-_K:]
    return cosines, top[np.argsort(-cosines[top])]
