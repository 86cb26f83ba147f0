"""For `gpucore search`: a collection's hits, and reranking."""

import json
from collections.abc import Sequence

import attrs
import click
import numpy as np

from gpucore.cli.common import print_json, printable, progress
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.search import Collection, Hit


def find_hits(collection: Collection, vectors: Array, counts: Array | None, k: int) -> list[list[Hit]]:
    """A query has `counts` of the vectors, and finds the rows that are nearest to any of them."""
    with progress("Searching"):
        found = iter(collection.search(np.atleast_2d(vectors), k))
    if counts is None:
        return list(found)
    results = []
    for count in counts:
        hits = [hit for _ in range(count) for hit in next(found)]
        best: dict[str | int, Hit] = {}
        for hit in sorted(hits, key=lambda hit: hit.score, reverse=collection.metric != "l2"):
            best.setdefault(hit.key, hit)
        results.append(list(best.values())[:k])
    return results


def reranked(
    queries: Sequence[str], found: Sequence[list[Hit]], k: int, model: str, revision: str | None, device: str | None
) -> list[list[Hit]]:
    """The best k of each query's hits, with the reranker's scores."""
    from gpucore.embedding import Reranker

    if textless := [hit.key for hits in found for hit in hits if not isinstance(hit.metadata.get("text"), str)]:
        raise InvalidArgument(f'--rerank reads the field "text" of each row, which {textless[0]!r} lacks')
    results = []
    with Reranker.load(model, device, revision=revision) as reranker, progress("Reranking", len(queries)) as advance:
        for query, hits in zip(queries, found, strict=True):
            ranking = reranker.rank(query, [hit.metadata["text"] for hit in hits], k)
            results.append([attrs.evolve(hits[each.index], score=each.score) for each in ranking])
            advance(1)
    return results


def report_hits(queries: Sequence[str | int], found: Sequence[list[Hit]], as_json: bool) -> None:
    results = list(zip(queries, found, strict=True))
    if as_json:
        print_json([{"query": query, "hits": [attrs.asdict(hit) for hit in hits]} for query, hits in results])
        return
    for query, hits in results:
        if len(results) > 1:
            click.secho(f"Query: {printable(str(query))}", bold=True)
        for hit in hits:
            match hit.metadata:
                case {"file": str(file), "line": int(line), "text": str(text)}:
                    place, passage = f"{file}:{line}", " ".join(text.split())
                case _:
                    place, passage = str(hit.key), json.dumps(hit.metadata, ensure_ascii=False)
            click.echo(f"{printable(place)}  {hit.score:.4f}  {printable(passage)}")
