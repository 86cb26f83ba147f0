"""Reading GGUF files. Only the header is read; tensors are views of the mapped file."""

import itertools
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, Self, TypeVar, overload

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.core.quants import dequantize
from gpucore.formats import gguf_names
from gpucore.formats.extras import require
from gpucore.formats.files import MappedFile, PathLike, check_size, locate, map_file

T = TypeVar("T")

MAX_HEADER_BYTES = 128 << 20  # a vocabulary of 262,144 tokens with its merges takes 16 MiB

_STRING, _ARRAY = 8, 9  # types of metadata
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_REQUIRED: Any = object()

# fmt: off
_DTYPES = {
    0: dtypes.float32, 1: dtypes.float16, 30: dtypes.bfloat16, 28: dtypes.float64,
    24: dtypes.int8, 25: dtypes.int16, 26: dtypes.int32, 27: dtypes.int64,
    2: dtypes.q4_0, 3: dtypes.q4_1, 6: dtypes.q5_0, 7: dtypes.q5_1, 8: dtypes.q8_0,
    10: dtypes.q2_k, 11: dtypes.q3_k, 12: dtypes.q4_k, 13: dtypes.q5_k, 14: dtypes.q6_k,
    19: dtypes.iq1_s, 29: dtypes.iq1_m, 16: dtypes.iq2_xxs, 17: dtypes.iq2_xs, 22: dtypes.iq2_s,
    18: dtypes.iq3_xxs, 21: dtypes.iq3_s, 20: dtypes.iq4_nl, 23: dtypes.iq4_xs, 39: dtypes.mxfp4,
}
# fmt: on


@attrs.frozen(eq=False)
class GGUFTensor:
    """One tensor of a GGUF file. On a device it takes `dtype.nbytes(shape)`."""

    name: str
    dtype: DType  # of `data()`: the file's own, or float16 for a rare type
    shape: tuple[int, ...]  # in NumPy's order, so a matrix is [outputs, inputs]
    offset: int  # from the start of the file
    nbytes: int  # in the file
    rare_type: str | None  # a type that gpucore has no kernels for, such as "TQ2_0"; `data()` expands it
    _mapped: MappedFile = attrs.field(repr=False)

    @property
    def path(self) -> Path:
        return self._mapped.path

    def data(self) -> Array:
        """The tensor as `dtype` stores it: a read-only view of the file, or a new array for a rare type."""
        stored = np.frombuffer(self._mapped, np.uint8, self.nbytes, self.offset)
        if self.rare_type:
            return _expand(stored, self.rare_type).reshape(self.shape)
        return stored.view(self.dtype.storage).reshape(self.dtype.storage_shape(self.shape))

    def read(self, out: Array, position: int = 0) -> None:
        """Fill the uint8 array `out` with the bytes of `data()` from `position` on, as `fill_buffers` asks."""
        if not self.rare_type:
            return self._mapped.read_into(self.offset + position, out)
        rows = np.frombuffer(self._mapped, np.uint8, self.nbytes, self.offset).reshape(math.prod(self.shape[:-1]), -1)
        size = self.dtype.nbytes(self.shape[-1:])
        first, end = position // size, math.ceil((position + out.size) / size)
        expanded = _expand(rows[first:end], self.rare_type)
        return np.copyto(out, expanded.reshape(-1).view(np.uint8)[position % size :][: out.size])

    def values(self) -> Array:
        """The tensor as a new float32 array."""
        if self.dtype.quantized:
            return dequantize(self.dtype, self.data())
        return self.dtype.decode(self.data()).astype(np.float32)


@attrs.frozen(eq=False)
class GGUF:
    """A GGUF file, or all the parts of a split one. Every tensor is known to lie whole within its file."""

    path: Path  # of the first part
    metadata: Mapping[str, Any] = attrs.field(repr=False)  # arrays are NumPy arrays, or lists of strings
    tensors: Mapping[str, GGUFTensor] = attrs.field(repr=False)  # in the files' order

    @classmethod
    def open(cls, source: PathLike, revision: str | None = None) -> Self:
        """Read the header of a path, or of a hub name: "owner/repository:file" or "owner/repository:Q4_K_M".

        Any part names a whole split model.
        """
        folder, name = locate(source, revision)
        if folder.snapshot and name.replace("-", "_").isidentifier():
            name = gguf_names.choose(folder.snapshot, name, str(folder))
        parts = [cls(path, *_Header(path).read()) for path in map(folder.file, gguf_names.parts(name))]

        tensors: dict[str, GGUFTensor] = {}
        for index, part in enumerate(parts):
            # A merged file keeps these keys, with a count of 0.
            number, total = part.get("split.no", int, 0), part.get("split.count", int, 1) or 1
            if (number, total) != (index, len(parts)):
                raise FileFormat(
                    f"{part.path} is part {number + 1} of {total} of a model, which its name does not say; "
                    f"keep all parts in one folder, with names that end like -00001-of-{total:05}.gguf"
                )
            if repeated := tensors.keys() & part.tensors:
                raise FileFormat(f"{part.path} repeats the tensor {min(repeated)} of an earlier part")
            tensors |= part.tensors
        first = parts[0]
        if len(parts) > 1 and (expected := first.get("split.tensors.count", int, len(tensors))) != len(tensors):
            raise FileFormat(f"the parts of {first.path} hold {len(tensors)} tensors, not {expected}")
        return cls(first.path, MappingProxyType(first.metadata), MappingProxyType(tensors))

    @overload
    def get(self, key: str, kind: type[T], default: None) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T = ...) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = _REQUIRED) -> T | None:
        """The metadata under `key`, checked to be a `kind`: int, float, bool, str, list or np.ndarray.

        With no `default`, a missing key raises.
        """
        if key not in self.metadata:
            if default is _REQUIRED:
                raise FileFormat(f"{self.path} lacks the metadata {key}")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise FileFormat(f"{key} in {self.path} should be {kind.__name__}, not {type(value).__name__}")
        return value


class _Header:
    """A cursor over one file. No count or length is believed until the file is seen to have room for it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = map_file(path)
        self.limit = min(len(self.data), MAX_HEADER_BYTES)
        self.at = 0

    def read(self) -> tuple[dict[str, Any], dict[str, GGUFTensor]]:
        if not b"GGUF".startswith(self.data[:4]):
            raise FileFormat(f"{self.path} is not a GGUF file: it starts with {self.data[:16]!r}")
        _, version, tensor_count, key_count = self.numbers("4sIQQ")
        if version not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise FileFormat(f"{self.path} is {found} GGUF; gpucore reads little-endian versions 2 and 3")
        self.need(13 * key_count + 24 * tensor_count)  # the least that each can take

        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self.string()) in metadata:
                self.damaged(f"the key {key[:100]!r} appears twice")
            metadata[key] = self.value()
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            self.damaged("general.alignment is not a power of two")

        listed: dict[str, GGUFTensor] = {}
        for _ in range(tensor_count):
            if (tensor := self.tensor()).name in listed:
                self.damaged(f"the tensor {tensor.name[:100]!r} appears twice")
            listed[tensor.name] = tensor
        start = self.at + -self.at % alignment
        tensors = {name: attrs.evolve(tensor, offset=start + tensor.offset) for name, tensor in listed.items()}
        spans = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
        for (_, end, name), (begin, _, following) in itertools.pairwise(spans):
            if begin < end:
                self.damaged(f"the tensors {name} and {following} overlap")
        check_size(self.path, spans[-1][1] if spans else 0, len(self.data))
        return metadata, tensors

    def tensor(self) -> GGUFTensor:
        name = self.string()
        (rank,) = self.numbers("I")
        if rank > 4:
            self.damaged(f"the tensor {name[:100]!r} has {rank} dimensions")
        *sizes, type_id, offset = self.numbers(f"{rank}QIQ")
        shape = tuple(reversed(sizes))
        if dtype := _DTYPES.get(type_id):
            rare, block, itemsize = None, dtype.block, dtype.itemsize
        else:
            dtype = dtypes.float16
            rare, block, itemsize = self.rare_type(name, type_id)
        if (shape[-1] if shape else 1) % block or math.prod(size or 1 for size in shape) >> 48:
            self.damaged(f"the {rare or dtype} tensor {name[:100]!r} cannot have the shape {shape}")
        return GGUFTensor(name, dtype, shape, offset, math.prod(shape) // block * itemsize, rare, self.data)

    def rare_type(self, name: str, type_id: int) -> tuple[str, int, int]:
        """The name, weights a block and bytes a block of a type that the gguf package can expand."""
        gguf = require("gguf")
        try:
            kind = gguf.GGMLQuantizationType(type_id)
            block, itemsize = gguf.GGML_QUANT_SIZES[kind]
            gguf.quants.dequantize(np.zeros(itemsize, np.uint8), kind)
        except (ValueError, KeyError, NotImplementedError) as error:
            raise UnsupportedModel(
                f"the tensor {name[:100]!r} in {self.path} has ggml type {type_id}, which the gguf package cannot "
                "decode; upgrade that package, or use another quantisation of the model"
            ) from error
        return kind.name, block, itemsize

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(self.scalar(kind))[0]
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            return self.strings(count)
        item = np.dtype("<" + self.scalar(kind))
        return np.frombuffer(self.take(count * item.itemsize), item)

    def scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            self.damaged(f"the value before byte {self.at:,} has the unknown type {kind}")
        return _SCALARS[kind]

    def string(self) -> str:
        return self.take(self.numbers("Q")[0]).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string`, `count` times over. Vocabularies make this loop nearly all of the reading time."""
        self.need(8 * count)
        data, at, last = self.data, self.at, self.limit - 8
        length_at = struct.Struct("<Q").unpack_from
        found = []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            if at > last:
                self.at = start - 8
                break
            found.append(data[start:at].decode("utf-8", "replace"))
        else:
            self.at = at
        return found + [self.string() for _ in range(count - len(found))]  # those at the very end, with every check

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def take(self, nbytes: int) -> bytes:
        self.need(nbytes)
        self.at += nbytes
        return self.data[self.at - nbytes : self.at]

    def need(self, nbytes: int) -> None:
        end = self.at + nbytes
        if end > MAX_HEADER_BYTES:
            self.damaged(f"its header claims {end:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
        if end > len(self.data):
            raise FileFormat(
                f"{self.path} is cut off within its header: expected at least {end:,} bytes, "
                f"found {len(self.data):,}; download it again"
            )

    def damaged(self, how: str) -> NoReturn:
        raise FileFormat(f"{self.path} is damaged: {how}")


def _expand(stored: Array, rare_type: str) -> Array:
    gguf = require("gguf")
    kind = gguf.GGMLQuantizationType[rare_type]
    block, itemsize = gguf.GGML_QUANT_SIZES[kind]
    blocks = stored.reshape(-1, itemsize)
    weights = np.empty((len(blocks), block), np.float16)
    step = (1 << 20) // block  # bounds the package's temporaries
    for start in range(0, len(blocks), step):
        slab = slice(start, start + step)
        weights[slab].reshape(-1)[:] = gguf.quants.dequantize(blocks[slab].reshape(-1), kind)
    return weights
