"""`gpucore search`"""

import os
from pathlib import Path
from typing import Any

import attrs
import click
import numpy as np

from gpucore.cli import common
from gpucore.cli.common import example, print_json, print_table, printable, progress
from gpucore.cli.data_files import lasting_name, reading_options, refuse_other_suffix, refuse_overwriting
from gpucore.cli.search_folders import index_files, read_files
from gpucore.cli.search_hits import find_hits, report_hits, reranked
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.core.files import as_path
from gpucore.formats.data import ReadOptions, Wanted, format_given, open_rows
from gpucore.formats.data.source import STANDARD_INPUT
from gpucore.formats.text_folders import TextFile
from gpucore.ops.search.scoring import METRICS
from gpucore.search import Collection, Hit, Index
from gpucore.search.inputs import as_matrix
from gpucore.search.pieces import best_of_each
from gpucore.search.storage import is_collection, looks_saved

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_CANDIDATES, _CANDIDATES_A_RESULT = 50, 4  # that the reranker is given, at least


@attrs.define
class _Rows:
    """FILE's rows, or the queries. Texts get their vectors later."""

    texts: list[str] = attrs.Factory(list)
    vectors: Array = attrs.Factory(lambda: np.empty(0))
    counts: Array | None = None  # of vectors for each text
    files: list[TextFile] = attrs.Factory(list)  # whose texts they are, if FILE is a folder


@click.command(
    "search",
    short_help="Find the nearest texts or vectors in a file or a folder.",
    epilog=example(
        'gpucore search notes.txt --model sentence-transformers/all-MiniLM-L6-v2 --query "a refund"',
        "gpucore search vectors.npy queries.npy -k 5",
    ),
)
@click.argument("file")
@click.argument("queries", required=False)
@click.option(
    "--query", "words", multiple=True, metavar="TEXT", help="Words to search for, in place of QUERIES. Repeatable."
)
@click.option("-k", type=click.IntRange(1), default=10, show_default=True, help="Results for each query.")
@click.option(
    "--metric", type=click.Choice(METRICS, case_sensitive=False), help="Default: cosine, or a saved index's own."
)
@click.option(
    "--save", type=as_path, metavar="INDEX", help="Also write the index, to search again without building it."
)
@click.option("--model", help=f"Embeds texts and --query. Default: a saved index's own, or for texts {_MODEL}.")
@common.revision_option
@click.option(
    "--rerank",
    is_flag=False,
    flag_value=_RERANKER,
    metavar="[MODEL]",
    help=f"Order the nearest texts with a reranker. Default: {_RERANKER}.",
)
@click.option("--rerank-revision", metavar="NAME", help="As --revision, for the reranker.")
@reading_options()
@reading_options("QUERIES", "query-")
@common.encoding_option
@click.option("--prompt", metavar="TEXT", help='Goes before each text of FILE, such as "passage: ".')
@common.device_option
@common.json_option
def command(
    file: str,
    queries: str | None,
    words: tuple[str, ...],
    k: int,
    metric: str | None,
    save: Path | None,
    model: str | None,
    revision: str | None,
    rerank: str | None,
    rerank_revision: str | None,
    prompt: str | None,
    device: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Find the rows of FILE that are nearest to each row of QUERIES, or to --query. Ids count from 0.

    FILE is a saved index, or like QUERIES holds texts or vectors: as lines, JSON Lines, JSON, CSV, TSV, Parquet, .npy
    or .npz. Either may be compressed, or "-" for standard input.

    FILE may also be a folder. Its text files are indexed in passages, and each result gives its file and line.
    """
    if (queries and words) or not (queries or words or save):
        raise click.UsageError("give either QUERIES or --query")
    if file == queries == STANDARD_INPUT:
        raise click.UsageError("only one of FILE and QUERIES can be standard input")
    if rerank_revision and not rerank:
        raise click.UsageError("--rerank-revision needs --rerank")
    if save:
        _check_target(save, file, queries)
    options, query_options = _options(reading, ""), _options(reading, "query_")
    if not queries and query_options.describes_layout:
        raise click.UsageError("the options that start with --query- are for QUERIES")
    asked = _read_queries(queries, query_options) if queries else _Rows(list(words))

    index: Index | Collection | None = None
    rows = _Rows()
    if file != STANDARD_INPUT and os.path.isdir(as_path(file)):  # noqa: PTH112 (Path.is_dir raises on some bad names)
        rows = _read_folder(as_path(file), options, save)
    elif file != STANDARD_INPUT and looks_saved(as_path(file)):
        index = _load(file, options, metric, device)
    else:
        rows = _read(file, options, Wanted.VECTORS if queries and not asked.texts else Wanted.EITHER)
    if prompt is not None and not rows.texts:
        raise InvalidArgument(f"--prompt goes before the texts of FILE, but {file} holds vectors")
    if rows.texts and queries and not (asked.texts or model):
        raise FileFormat(f"{file} holds texts, but {queries} vectors; give --query, or the --model that made those")
    if rerank and not (asked.texts and (rows.texts or isinstance(index, Collection))):
        raise InvalidArgument("--rerank needs queries in words, and texts: a file, a folder or a folder's saved index")

    recorded = None if index is None else index.model
    model, fingerprint = model or (_MODEL if rows.texts else recorded), None
    if asked.texts and not model:
        raise InvalidArgument(
            f"{file} does not say which model made its vectors, so name that one with --model; "
            "or if its numbers are texts, give --lines or --field"
        )
    if model and (rows.texts or asked.texts or recorded not in (None, model)):
        from gpucore.cli.search_models import check_model, embed_whole  # searching vectors needs no tokenizer
        from gpucore.embedding import Embedder

        embedder = Embedder.load(model, device, revision=revision)
        with embedder, progress("Embedding", len(rows.texts)) as advance:
            if index is not None:
                check_model(index, file, embedder)
            if asked.texts:
                asked.vectors, asked.counts = embed_whole(embedder, asked.texts, None)
            if rows.files:
                index = index_files(rows.files, embedder, prompt, metric or "cosine", advance)
            elif rows.texts:
                rows.vectors, rows.counts = embed_whole(embedder, rows.texts, prompt, advance)
            fingerprint = embedder.fingerprint if save else None
    if index is None:
        index = _build(rows, metric or "cosine", device)

    if save:
        as_matrix(asked.vectors, None, "queries", index.width)  # so that queries that cannot run replace no file
        _save(index, save, model, fingerprint)
        if not (queries or words or as_json):
            return
    depth = max(_CANDIDATES, _CANDIDATES_A_RESULT * k) if rerank else k
    if isinstance(index, Collection):
        found = find_hits(index, asked.vectors, asked.counts, depth) if queries or words else []
        if rerank:
            found = reranked(asked.texts, found, k, rerank, rerank_revision, device)
        report_hits(asked.texts or range(len(found)), found, as_json)
        return
    scores, ids = _search(index, asked, depth)
    if rerank:
        found = [[Hit(i, 0, {"text": rows.texts[i]}) for i in some] for some in ids.tolist()]
        found = reranked(asked.texts, found, k, rerank, rerank_revision, device)
        scores = np.array([[hit.score for hit in hits] for hits in found])
        ids = np.array([[hit.key for hit in hits] for hits in found])
    _report(list(asked.texts or range(len(ids))), scores, ids, rows.texts, as_json)


def _check_target(save: Path, file: str, queries: str | None) -> None:
    refuse_overwriting(save, "--save", file, queries)
    refuse_other_suffix(save, "a saved index is a safetensors file", "safetensors")
    if not save.parent.is_dir():
        raise FileFormat(f"{save} cannot be written: there is no folder {save.parent}")


def _options(reading: dict[str, Any], prefix: str) -> ReadOptions:
    field, lines, format, header = (reading[prefix + name] for name in ("field", "lines", "format", "header"))
    return ReadOptions(field=field, format=format_given(format, lines), header=header, encoding=reading["encoding"])


def _read_queries(path: str, options: ReadOptions) -> _Rows:
    try:
        return _read(path, options, Wanted.EITHER)
    except FileFormat as error:
        if not any(f" --{option}" in error.message for option in ("field", "lines", "header")):
            raise
        raise FileFormat(f"{error.message}. For QUERIES, write --query-field, --query-lines and so on") from None


def _read(path: str, options: ReadOptions, wanted: Wanted) -> _Rows:
    with progress(f"Reading {Path(path).name}"), open_rows(path, options, wanted) as rows:
        if isinstance(rows, np.ndarray):
            return _Rows(vectors=rows)
        if not (texts := list(rows)):
            raise FileFormat(f"{path} holds no text and no vectors")
        return _Rows(texts)


def _read_folder(folder: Path, options: ReadOptions, save: Path | None) -> _Rows:
    if options.describes_layout:
        raise InvalidArgument(f"{folder} is a folder, whose files are read as plain text, with no fields or format")
    files = read_files(folder, options.encoding)
    if save:
        refuse_overwriting(save, "--save", *(str(folder.absolute() / file.name) for file in files))
    return _Rows([file.text for file in files], files=files)


def _load(file: str, options: ReadOptions, metric: str | None, device: str | None) -> Index | Collection:
    if options.describes_layout:
        raise InvalidArgument(f"{file} is a saved index, which has no fields or lines; for QUERIES, give --query-field")
    with progress(f"Loading {Path(file).name}"):
        index = Collection.load(file, device) if is_collection(as_path(file)) else Index.load(file, device)
    if metric not in (None, index.metric):
        raise InvalidArgument(f"{file} was saved with the metric {index.metric}, so it cannot be searched by {metric}")
    return index


def _build(rows: _Rows, metric: str, device: str | None) -> Index:
    with progress("Indexing"):
        if rows.counts is None:
            return Index(rows.vectors, metric, device)
        index = Index.from_pieces(rows.vectors, rows.counts, metric, device)
        index.remove([row for row, text in enumerate(rows.texts) if not text.strip()])
        return index


def _save(index: Index | Collection, path: Path, model: str | None, fingerprint: str | None) -> None:
    index.model = model and lasting_name(model)
    index.fingerprint = fingerprint or index.fingerprint
    with progress(f"Saving {path.name}"):
        index.save(path)


def _search(index: Index, asked: _Rows, k: int) -> tuple[Array, Array]:
    """A query in several pieces finds the rows that are nearest to any of them."""
    with progress("Searching", len(np.atleast_2d(asked.vectors))) as advance:
        scores, ids = map(np.atleast_2d, index.search(asked.vectors, k, progress=advance))
    if asked.counts is None or len(asked.counts) == len(ids):
        return scores, ids
    ends = np.cumsum(asked.counts)[:-1]
    merged = [
        best_of_each(own_scores.reshape(1, -1), own_ids.reshape(1, -1), ids.shape[1], index.metric)
        for own_scores, own_ids in zip(np.split(scores, ends), np.split(ids, ends), strict=True)
    ]
    return np.vstack([scores for scores, _ in merged]), np.vstack([ids for _, ids in merged])


def _report(queries: list[str | int], scores: Array, ids: Array, texts: list[str], as_json: bool) -> None:
    results = zip(queries, scores.tolist(), ids.tolist(), strict=True)
    if as_json:
        print_json(
            [
                {"query": query, "ids": found, "scores": values}
                | ({"texts": [texts[i] for i in found]} if texts else {})
                for query, values, found in results
            ]
        )
    elif texts:
        for query, values, found in results:
            rows = [(i, f"{v:.4f}", printable(texts[i])) for i, v in zip(found, values, strict=True)]
            print_table(("id", "score", printable(str(query))), rows)
    else:
        click.echo("query\tid\tscore")
        for query, values, found in results:
            click.echo("".join(f"{query}\t{i}\t{v:.7g}\n" for i, v in zip(found, values, strict=True)), nl=False)
