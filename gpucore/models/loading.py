"""From declared tensors to tensors on a device, with little spare memory."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.buffer import fill_buffers
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.tensor import Tensor
from gpucore.models.checkpoint import Tensors
from gpucore.models.parameters import Computed, Matrix
from gpucore.models.views import View, converted
from gpucore.ops.dispatch.operands import leaves, transform
from gpucore.ops.transformer.prepare import PIECES

Progress: TypeAlias = Callable[[int, int], object]  # gets the bytes done, and the bytes in all
Record = TypeVar("Record")


class _Upload(NamedTuple):
    """A matrix as it goes to the device."""

    matrix: Matrix
    parts: list[View]
    shape: tuple[int, int]
    dtype: DType
    nbytes: int


class Loader(Generic[Record]):
    """Loads a record, such as a `Model`, that holds placeholders. Making one checks each against the files."""

    def __init__(self, declared: Record, tensors: Tensors, activations: DType = dtypes.float32) -> None:
        self._activations = activations
        self._uploads: list[_Upload] = []
        self._computed: dict[Computed, list[View | None]] = {}
        for leaf in dict.fromkeys(leaf for leaf in leaves(declared) if isinstance(leaf, (Matrix, Computed))):
            parts = [tensors.find(part) for part in leaf.parts]
            if isinstance(leaf, Computed):
                self._computed[leaf] = parts
            elif present := [part for part in parts if part]:
                self._uploads.append(self._upload_of(leaf, present))
        stored = {upload.matrix for upload in self._uploads}

        def in_use(leaf: Any) -> Any:
            return leaf.tied_to if isinstance(leaf, Matrix) and leaf.tied_to and leaf not in stored else leaf

        self.declared: Record = transform(declared, in_use)

    def only(self, part: Any) -> "Loader[Any]":
        """A loader for some of its record."""
        wanted = {leaf for leaf in leaves(part) if isinstance(leaf, (Matrix, Computed))}
        loader = copy.copy(self)
        loader.declared = part
        loader._uploads = [upload for upload in self._uploads if upload.matrix in wanted]
        loader._computed = {leaf: parts for leaf, parts in self._computed.items() if leaf in wanted}
        return loader

    def without(self, part: Any) -> Self:
        """A loader that leaves the matrices of `part` as placeholders."""
        loader, left = copy.copy(self), {leaf for leaf in leaves(part) if isinstance(leaf, Matrix)}
        loader._uploads = [upload for upload in self._uploads if upload.matrix not in left]
        return loader

    @property
    def matrix_bytes(self) -> int:
        """What `load` counts its progress in."""
        return sum(upload.nbytes for upload in self._uploads)

    @property
    def sizes(self) -> list[int]:
        """The bytes of each buffer, before a backend puts matrices into its own layout."""
        vectors = (sum(4 * math.prod(part.shape) for part in parts if part) for parts in self._computed.values())
        return [*(upload.nbytes for upload in self._uploads), *filter(None, vectors)]

    @property
    def least_bytes(self) -> int:
        """A backend may narrow a weight to 16 bits."""
        return sum(
            each.nbytes if each.matrix.plain else min(each.nbytes, 2 * math.prod(each.shape)) for each in self._uploads
        )

    def load(self, device: Device, progress: Progress | None = None) -> Record:
        """The same record, with tensors for its placeholders."""
        loaded: dict[Matrix | Computed, Any] = dict(self._matrices(device, progress))
        for computed, parts in self._computed.items():
            values = computed.compute(*(part and part.values() for part in parts))
            if values is not None:
                loaded[computed] = device.empty(values.shape, name=computed.name or next(filter(None, parts)).name)
                loaded[computed].write(np.ascontiguousarray(values, np.float32), wait=False)

        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, Matrix):
                return loaded.get(leaf, leaf)
            return loaded.get(leaf) if isinstance(leaf, Computed) else leaf

        record: Record = transform(self.declared, replaced)
        return record

    def _upload_of(self, matrix: Matrix, parts: list[View]) -> _Upload:
        dtype = parts[0].dtype
        if matrix.scale != 1 or any(part.dtype is not dtype for part in parts):
            dtype = self._activations
        elif dtype.quantized and (matrix.plain or self._activations is dtypes.float16):
            dtype = dtypes.float16  # the tuned ops for float16 activations take no quantised weights
        shape = sum(part.rows for part in parts), parts[0].shape[-1]
        return _Upload(matrix, parts, shape, dtype, dtype.nbytes(shape))

    def _matrices(self, device: Device, progress: Progress | None) -> Iterator[tuple[Matrix, Any]]:
        """A backend may copy each weight into its own layout, so only one group at a time is held twice."""
        weights = [upload for upload in self._uploads if not upload.matrix.plain]
        done, total = 0, self.matrix_bytes
        for group in (*_groups(weights), *([upload] for upload in self._uploads if upload.matrix.plain)):
            yield from self._prepared(group, device)
            done += sum(upload.nbytes for upload in group)
            if progress:
                progress(done, total)

    def _prepared(self, group: list[_Upload], device: Device) -> list[tuple[Matrix, Any]]:
        pairs = [(upload, _allocate(upload, device)) for upload in group]
        fill_buffers(device, [each for upload, tensors in pairs for each in _copies(upload, tensors)])
        return [(upload.matrix, self._finished(upload, tensors)) for upload, tensors in pairs]

    def _finished(self, upload: _Upload, tensors: list[Tensor]) -> Any:
        if len(tensors) > 1:
            return ops.Weight(PIECES, upload.dtype, upload.shape, tuple(tensors))
        return tensors[0] if upload.matrix.plain else ops.prepare(tensors[0], self._activations)


def tensors_in(record: object) -> list[Tensor]:
    """Each once, though layers may share them."""
    return list(dict.fromkeys(leaf for leaf in leaves(record) if isinstance(leaf, Tensor)))


def _groups(uploads: Sequence[_Upload]) -> Iterator[list[_Upload]]:
    """Runs of matrices, largest first. Each run's second copy fits in the room that later ones will take."""
    uploads = sorted(uploads, key=lambda upload: upload.nbytes, reverse=True)
    later, held = sum(upload.nbytes for upload in uploads), 0
    group: list[_Upload] = []
    for upload in uploads:
        later -= upload.nbytes
        if group and held + upload.nbytes > min(uploads[0].nbytes, later):
            yield group
            group, held = [], 0
        group.append(upload)
        held += upload.nbytes
    if group:
        yield group


def _allocate(upload: _Upload, device: Device) -> list[Tensor]:
    """One tensor or, above the device's largest allocation, several of whole rows or of a stack's whole matrices."""
    (rows, width), first = upload.shape, upload.parts[0]
    largest = device.info.max_allocation
    if largest is None or upload.nbytes <= largest:
        return [device.empty(upload.shape, upload.dtype, first.name)]
    unit = first.shape[-2] if len(first.shape) > 2 else 1
    step = max(largest // upload.dtype.nbytes((unit, width)), 1) * unit
    return [device.empty((min(step, rows - top), width), upload.dtype, first.name) for top in range(0, rows, step)]


def _copies(upload: _Upload, tensors: list[Tensor]) -> Iterator[Any]:
    """For `fill_buffers`: each part's places in the tensors, and what reads them."""
    step, top = len(tensors[0]), 0
    for part in upload.parts:
        view = converted(part, upload.dtype, upload.matrix.scale)
        done = 0
        while done < part.rows:
            piece, row = divmod(top + done, step)
            count = min(part.rows - done, step - row)
            read = partial(_read_after, view, done * view.row_bytes)
            yield tensors[piece].buffer, row * view.row_bytes, count * view.row_bytes, read
            done += count
        top += part.rows


def _read_after(view: View, skipped: int, out: Array, position: int) -> None:
    view.read(out, skipped + position)
