"""`gpucore search`"""

from pathlib import Path

import click
import numpy as np

from gpucore.cli.common import device_option, json_option, print_json, print_table, progress
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.core.files import as_path
from gpucore.ops.scoring import METRICS
from gpucore.search import Index
from gpucore.search.inputs import as_matrix
from gpucore.search.storage import looks_saved

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")  # which a terminal would act on


@click.command("search")
@click.argument("file", type=as_path)
@click.argument("queries", type=as_path, required=False)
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
@click.option("--field", metavar="NAME", help='The field of each JSON Lines record. Default: "text".')
@click.option("--lines", is_flag=True, help="Take each line as it is, even if it is JSON.")
@click.option("--prompt", metavar="TEXT", help='Goes before each text of FILE, such as "passage: ".')
@device_option
@json_option
def command(
    file: Path,
    queries: Path | None,
    words: tuple[str, ...],
    k: int,
    metric: str | None,
    save: Path | None,
    model: str | None,
    field: str | None,
    lines: bool,
    prompt: str | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Find the rows of FILE that are nearest to each row of QUERIES (.npy), or to --query.

    FILE is a saved index or .npy. Without QUERIES it may be text: one on each line, or JSON Lines. Ids count from 0.
    """
    if (queries and words) or not (queries or words or save):
        raise click.UsageError("give either QUERIES or --query")
    if save and save.exists() and any(path and path.exists() and save.samefile(path) for path in (file, queries)):
        raise InvalidArgument(f"the index would overwrite {save}, which is an input; give another --save")
    if save and not save.parent.is_dir():
        raise FileFormat(f"{save} cannot be written: there is no folder {save.parent}")
    wanted = _read_vectors(queries) if queries else np.empty(0)
    texts = None if queries or _is_npy(file) or looks_saved(file) else _read_texts(file, field, lines)
    if texts is None:
        with progress(f"Indexing {file.name}"):
            index = _open(file, metric, device)
    model = model or (_MODEL if texts else index.model)
    if words and not model:
        raise InvalidArgument(f"{file} does not say which model made its vectors, so name that one with --model")
    if model and (words or texts):
        from gpucore.embedding import Embedder

        with Embedder.load(model, device) as embedder, progress("Embedding", len(texts or ())) as advance:
            wanted, vectors = (
                embedder.encode(words),
                embedder.embed(texts or [], prompt=prompt, progress=advance).vectors,
            )
        if texts:
            index = Index(vectors, metric or "cosine", device)
            index.remove([row for row, text in enumerate(texts) if not text.strip()])
    if save:
        as_matrix(wanted, None, "queries", index.width)  # so that queries that cannot run replace no file
        index.model = model and (str(as_path(model).resolve()) if as_path(model).is_dir() else model)
        with progress(f"Saving {save.name}"):
            index.save(save)
        if not (queries or words or as_json):
            return
    with progress("Searching", len(np.atleast_2d(wanted))) as advance:
        scores, ids = map(np.atleast_2d, index.search(wanted, k, progress=advance))
    _report(list(words or range(len(ids))), scores, ids, texts, as_json)


def _open(file: Path, metric: str | None, device: str | None) -> Index:
    if _is_npy(file):
        return Index(_read_vectors(file), metric or "cosine", device)
    if file.is_file() and not looks_saved(file):
        raise FileFormat(f"{file} is neither .npy nor a saved index; to search a file of texts, give --query")
    index = Index.load(file, device)
    if metric not in (None, index.metric):
        raise InvalidArgument(f"{file} was saved with the metric {index.metric}, so it cannot be searched by {metric}")
    return index


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _read_vectors(path: Path) -> Array:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        raise FileFormat(f"{path} cannot be read: {error.strerror or error}") from error
    except Exception as error:  # a header is Python source, so NumPy passes on whatever its parser raises
        raise FileFormat(f"{path} is not a whole .npy file of numbers: {error}") from error


def _read_texts(path: Path, field: str | None, lines: bool) -> list[str]:
    from gpucore.formats.texts import read_texts

    if not (texts := list(read_texts(path, field, lines=lines))):
        raise FileFormat(f"{path} holds no text to search")
    return texts


def _report(queries: list[str | int], scores: Array, ids: Array, texts: list[str] | None, as_json: bool) -> None:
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
            rows = [(i, f"{v:.4f}", texts[i].translate(_CONTROLS)) for i, v in zip(found, values, strict=True)]
            print_table(("id", "score", str(query)), rows)
    else:
        click.echo("query\tid\tscore")
        for query, values, found in results:
            click.echo("".join(f"{query}\t{i}\t{v:.7g}\n" for i, v in zip(found, values, strict=True)), nl=False)
