"""The saved index. docs/search.md describes the format."""

import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import DtypeMismatch, FileFormat
from gpucore.formats import safetensors
from gpucore.formats.files import PathLike
from gpucore.ops.scoring import METRICS
from gpucore.search.searching import Snapshot

FORMAT, VERSION = "gpucore.search.Index", "1"


@attrs.frozen
class Saved:
    """A file's contents. The arrays are mapped, not read."""

    metric: str
    next_id: int
    ids: Array
    vectors: Array
    model: str | None


def save(path: PathLike, snapshot: Snapshot, width: int, model: str | None) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "metric": snapshot.metric, "next_id": str(snapshot.next_id)}
    if model is not None:
        metadata["model"] = str(model)  # it may be a Path
    shape = snapshot.count, width
    checksum = np.array([_seed(metadata, shape)], np.uint32)

    def summed(pieces: Iterable[Array]) -> Iterator[Array]:
        for piece in pieces:
            checksum[0] = zlib.crc32(piece.data, int(checksum[0]))
            yield piece

    ids = (segment.live_ids() for segment in snapshot.segments)
    vectors = (piece for segment in snapshot.segments for piece in segment.live_vectors())
    tensors = {
        "ids": safetensors.Pieces(shape[:1], np.int64, summed(ids)),
        "vectors": safetensors.Pieces(shape, np.float32, summed(vectors)),
        "checksum": safetensors.Pieces(1, np.uint32, [checksum]),  # written last, by when it is complete
    }
    safetensors.write(path, tensors, metadata)


def load(path: PathLike) -> Saved:
    try:
        file = safetensors.Safetensors.open(path)
    except DtypeMismatch as error:
        raise FileFormat(f"{path} is not a saved index: {error.message}") from None
    metadata = file.metadata
    if metadata.get("format") != FORMAT:
        raise FileFormat(f"{path} is a safetensors file, but not one that Index.save wrote")
    if metadata.get("version") != VERSION:
        raise FileFormat(f"{path} has format version {metadata.get('version')}; this gpucore reads version {VERSION}")

    ids, vectors, checksum = map(file.array, ("ids", "vectors", "checksum"))
    layout = [(array.dtype.name, array.ndim) for array in (ids, vectors, checksum)]
    if layout != [("int64", 1), ("float32", 2), ("uint32", 1)] or len(ids) != len(vectors) or not vectors.shape[1]:
        raise FileFormat(f"{path} is damaged: its tensors have the wrong types or shapes")
    if checksum.tolist() != [zlib.crc32(vectors.data, zlib.crc32(ids.data, _seed(metadata, vectors.shape)))]:
        raise FileFormat(f"{path} is damaged: its checksum does not match; restore it from a copy, or build it again")
    metric, next_id = metadata.get("metric", ""), metadata.get("next_id", "")
    if metric not in METRICS or not next_id.isdecimal() or len(next_id) > 18:
        raise FileFormat(f"{path} is damaged: it lacks a valid metric or next_id")
    if (np.diff(ids, prepend=-1, append=int(next_id)) <= 0).any():
        raise FileFormat(f"{path} is damaged: its ids must ascend from 0 and stay below next_id")
    return Saved(metric, int(next_id), ids, vectors, metadata.get("model"))


def looks_saved(path: Path) -> bool:
    """Whether a file starts as safetensors does. It does not touch a pipe, which can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(9)[4:] == b"\0\0\0\0{"
    return False


def _seed(metadata: Mapping[str, str], shape: tuple[int, ...]) -> int:
    model = [metadata["model"]] if "model" in metadata else []
    return zlib.crc32(json.dumps([metadata.get("metric"), metadata.get("next_id"), *shape, *model]).encode())
