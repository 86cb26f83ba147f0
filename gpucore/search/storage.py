"""The saved index and collection. docs/internals/search.md describes the formats."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import DtypeMismatch, FileFormat
from gpucore.core.tensor import Shape
from gpucore.formats import safetensors
from gpucore.formats.files import PathLike
from gpucore.ops.search.scoring import METRICS
from gpucore.search.pieces import LaterPieces
from gpucore.search.searching import Snapshot

FORMAT, VERSION = "gpucore.search.Index", "1"
COLLECTION_FORMAT, COLLECTION_VERSION = "gpucore.search.Collection", "1"
_CLASSES = {FORMAT: "Index", COLLECTION_FORMAT: "Collection"}
_PIECES = "piece_"  # goes before the names of the tensors that a file may have besides


@attrs.frozen
class Saved:
    """A file's contents. The arrays are mapped, not read."""

    metric: str
    next_id: int
    ids: Array
    vectors: Array
    model: str | None
    fingerprint: str | None
    piece_ids: Array  # the row of each later piece
    piece_vectors: Array


@attrs.frozen
class SavedCollection:
    metric: str
    vectors: Array  # mapped, not read
    lines: list[str]
    model: str | None
    fingerprint: str | None


def save(
    path: PathLike, rows: Snapshot, width: int, model: str | None, fingerprint: str | None, later: LaterPieces | None
) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "metric": rows.metric, "next_id": str(rows.next_id)}
    metadata |= _provenance(model, fingerprint)
    shape = rows.count, width
    ids = (segment.live_ids() for segment in rows.segments)
    tensors = _checksummed("", ids, _vectors(rows), shape, _seed(metadata, shape))
    if later or fingerprint is not None:
        kept = later.within(rows) if later else np.zeros(0, bool)
        owners, pieces = ([later.owners[kept]], later.vectors(kept)) if later else ([], iter(()))
        shape = int(kept.sum()), width
        tensors |= _checksummed(_PIECES, owners, pieces, shape, _piece_seed(metadata, shape))
    safetensors.write(path, tensors, metadata)


def load(path: PathLike) -> Saved:
    file = _open(path, FORMAT, VERSION)
    metadata = file.metadata
    ids, vectors = _checked(file, "", _seed)
    metric, next_id = metadata.get("metric", ""), metadata.get("next_id", "")
    if metric not in METRICS or not next_id.isdecimal() or len(next_id) > 18:
        raise FileFormat(f"{path} is damaged: it lacks a valid metric or next_id")
    if (np.diff(ids, prepend=-1, append=int(next_id)) <= 0).any():
        raise FileFormat(f"{path} is damaged: its ids must ascend from 0 and stay below next_id")
    piece_ids, pieces = ids[:0], vectors[:0]
    if "fingerprint" in metadata or any(name.startswith(_PIECES) for name in file.entries):
        piece_ids, pieces = _checked(file, _PIECES, _piece_seed)
    if pieces.shape[1] != vectors.shape[1] or (np.diff(piece_ids) < 0).any() or not np.isin(piece_ids, ids).all():
        raise FileFormat(f"{path} is damaged: its pieces do not match its rows")
    model, fingerprint = metadata.get("model"), metadata.get("fingerprint")
    return Saved(metric, int(next_id), ids, vectors, model, fingerprint, piece_ids, pieces)


def save_collection(
    path: PathLike, rows: Snapshot, width: int, model: str | None, fingerprint: str | None, lines: Sequence[str]
) -> None:
    metadata = {"format": COLLECTION_FORMAT, "version": COLLECTION_VERSION, "metric": rows.metric}
    metadata |= _provenance(model, fingerprint)
    shape, records = (rows.count, width), np.frombuffer("\n".join(lines).encode(), np.uint8)
    seed = _collection_seed(records, metadata, shape)
    tensors = _checksummed("", [np.arange(rows.count)], _vectors(rows), shape, seed)
    safetensors.write(path, {**tensors, "records": records}, metadata)


def load_collection(path: PathLike) -> SavedCollection:
    file = _open(path, COLLECTION_FORMAT, COLLECTION_VERSION)
    metadata, records = file.metadata, file.array("records")
    _, vectors = _checked(file, "", partial(_collection_seed, records))
    if (metric := metadata.get("metric", "")) not in METRICS:
        raise FileFormat(f"{path} is damaged: it lacks a valid metric")
    lines = str(records.data, "ascii", "replace").splitlines()
    return SavedCollection(metric, vectors, lines, metadata.get("model"), metadata.get("fingerprint"))


def is_collection(path: Path) -> bool:
    """For a file that `looks_saved`."""
    with contextlib.suppress(DtypeMismatch):
        return safetensors.Safetensors.open(path).metadata.get("format") == COLLECTION_FORMAT
    return False


def looks_saved(path: Path) -> bool:
    """Whether a file starts as safetensors does. It does not touch a pipe, which can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(9)[4:] == b"\0\0\0\0{"
    return False


def _open(path: PathLike, format: str, version: str) -> safetensors.Safetensors:
    try:
        file = safetensors.Safetensors.open(path)
    except DtypeMismatch as error:
        raise FileFormat(f"{path} is not a saved {_CLASSES[format].lower()}: {error.message}") from None
    if (found := file.metadata.get("format", "")) not in _CLASSES:
        raise FileFormat(f"{path} is a safetensors file, but not one that {_CLASSES[format]}.save wrote")
    if found != format:
        raise FileFormat(f"{path} is a saved {_CLASSES[found]}; open it with {_CLASSES[found]}.load")
    if (written := file.metadata.get("version")) != version:
        raise FileFormat(f"{path} has format version {written}; this gpucore reads version {version}")
    return file


def _provenance(model: str | None, fingerprint: str | None) -> dict[str, str]:
    return {key: value for key, value in (("model", model), ("fingerprint", fingerprint)) if value is not None}


def _vectors(rows: Snapshot) -> Iterator[Array]:
    return (some for segment in rows.segments for some in segment.live_vectors())


def _checksummed(
    prefix: str, ids: Iterable[Array], vectors: Iterable[Array], shape: Shape, seed: int
) -> dict[str, safetensors.Pieces]:
    checksum = np.array([seed], np.uint32)

    def summed(arrays: Iterable[Array]) -> Iterator[Array]:
        for array in arrays:
            checksum[0] = zlib.crc32(array.data, int(checksum[0]))
            yield array

    return {
        f"{prefix}ids": safetensors.Pieces(shape[:1], np.int64, summed(ids)),
        f"{prefix}vectors": safetensors.Pieces(shape, np.float32, summed(vectors)),
        f"{prefix}checksum": safetensors.Pieces(1, np.uint32, [checksum]),  # written last, by when it is complete
    }


def _checked(
    file: safetensors.Safetensors, prefix: str, seed: Callable[[Mapping[str, str], Shape], int]
) -> tuple[Array, Array]:
    """Undo `_checksummed`."""
    ids, vectors, checksum = (file.array(prefix + name) for name in ("ids", "vectors", "checksum"))
    layout = [(array.dtype.name, array.ndim) for array in (ids, vectors, checksum)]
    if layout != [("int64", 1), ("float32", 2), ("uint32", 1)] or len(ids) != len(vectors) or not vectors.shape[1]:
        raise FileFormat(f"{file.path} is damaged: its tensors have the wrong types or shapes")
    if checksum.tolist() != [zlib.crc32(vectors.data, zlib.crc32(ids.data, seed(file.metadata, vectors.shape)))]:
        raise FileFormat(
            f"{file.path} is damaged: its checksum does not match; restore it from a copy, or build it again"
        )
    return ids, vectors


def _collection_seed(records: Array, metadata: Mapping[str, str], shape: Shape) -> int:
    settings = [metadata.get(key) for key in ("metric", "model", "fingerprint")]
    return zlib.crc32(records.data, zlib.crc32(json.dumps([*settings, *shape]).encode()))


def _piece_seed(metadata: Mapping[str, str], shape: Shape) -> int:
    return zlib.crc32(json.dumps([metadata.get("fingerprint"), *shape]).encode())


def _seed(metadata: Mapping[str, str], shape: Shape) -> int:
    model = [metadata["model"]] if "model" in metadata else []
    return zlib.crc32(json.dumps([metadata.get("metric"), metadata.get("next_id"), *shape, *model]).encode())
