"""For `gpucore search`: embedding texts whole, and making sure that a saved index meets the model that made it."""

from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from gpucore.cli.data_files import lasting_name
from gpucore.cli.search_folders import PIECE_TOKENS
from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, InvalidArgument, UnsupportedModel
from gpucore.embedding import Embedder
from gpucore.search.provenance import Provenance


class Embedded(NamedTuple):
    vectors: Array  # of every piece, in order
    counts: Array  # of pieces in each text


def embed_whole(
    embedder: Embedder, texts: Sequence[str], prompt: str | None, progress: Callable[[int], object] | None = None
) -> Embedded:
    """A text that is longer than the model's limit gets a vector for each of its pieces."""
    result, counts = embedder.embed(texts, prompt=prompt, progress=progress), np.ones(len(texts), np.int64)
    long = np.flatnonzero(result.truncated).tolist()
    splits = embedder.split_each([texts[row] for row in long], prompt=prompt, max_tokens=PIECE_TOKENS)
    pieces = [piece.text for split in splits for piece in split]
    counts[long] = [len(split) for split in splits]
    if not pieces:
        return Embedded(result.vectors, counts)
    vectors = np.repeat(result.vectors, counts, axis=0)
    vectors[np.repeat(result.truncated, counts)] = embedder.encode(pieces, prompt=prompt)
    return Embedded(vectors, counts)


def check_model(index: Provenance, file: str, embedder: Embedder) -> None:
    """Refuse another model than the one that made `index`. The same one may have moved, or go by another name."""
    given = lasting_name(embedder.name)
    fingerprint = index.fingerprint
    if fingerprint is None:
        if index.model in (None, given):
            return
        fingerprint = _fingerprint_by_name(str(index.model), file, embedder)
    if fingerprint != embedder.fingerprint:
        if given == index.model:
            remedy = "build the index again, or for a hub model give the --revision that made it"
            raise InvalidArgument(f"the model {given} has changed since it made {file}; {remedy}")
        raise InvalidArgument(
            f"{file} was made by the model {index.model}, so queries from {given} would find the wrong rows; "
            "leave --model out, or build the index again"
        )


def _fingerprint_by_name(model: str, file: str, embedder: Embedder) -> str:
    """For an index that records only a name. If that model is gone, one in a folder of the same name stands for it."""
    try:
        with Embedder.load(model, embedder.device) as recorded:
            return recorded.fingerprint
    except (FileFormat, UnsupportedModel) as error:
        name = PureWindowsPath(model).name  # which takes either kind of slash
        if PureWindowsPath(lasting_name(embedder.name)).name == name:
            return embedder.fingerprint
        raise InvalidArgument(
            f"{file} was made by the model {model}, which does not load, so it cannot be compared with "
            f"{embedder.name}; if they are the same, give that one's folder the name {name}"
        ) from error
