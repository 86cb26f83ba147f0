"""From a model's files to a `Model` on a device, a layer at a time, so that it needs little spare memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, FileFormat, ShapeMismatch
from gpucore.core.tensor import Shape, Tensor
from gpucore.embedding.description import Dense, Description
from gpucore.embedding.jobs import refuse_task_head
from gpucore.embedding.model import Layer, Linear, Model
from gpucore.formats.safetensors import Entry
from gpucore.formats.weights import find_weights
from gpucore.ops import Norm
from gpucore.ops.launching import FLOATS

_WORDS = "embeddings.word_embeddings.weight"
_BUCKETS, _REACH = 32, 128  # of MPNet's relative positions


class Checkpoint:
    """The tensors in a model's files, checked as they are asked for."""

    def __init__(self, description: Description, within: str, device: Device, used: dict[str, Entry]) -> None:
        self.description, self.device = description, device
        self.used, self._module = used, len(used)  # numbered, so that a folder's name is no part of a model's identity
        self.entries = {self._usual(name): entry for name, entry in find_weights(description.folder, within).items()}

    def _usual(self, name: str) -> str:
        name = name.removeprefix(self.description.family.prefix)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def entry(self, name: str, *shape: int | None) -> Entry:
        if name not in self.entries:
            raise FileFormat(f"the tensor {name} is missing from {self.description.folder}")
        entry = self.entries[name]
        if entry.dtype not in FLOATS:
            raise DtypeMismatch(f"{name} in {entry.path} is {entry.dtype}, but must be float32, float16 or bfloat16")
        wanted = tuple(size or max(has, 1) for size, has in zip(shape, (*entry.shape, 0, 0), strict=False))
        if entry.shape != wanted:
            raise ShapeMismatch(f"{name} in {entry.path} has shape {entry.shape}, but the settings call for {wanted}")
        self.used[f"{self._module}.{name}"] = entry
        return entry

    def values(self, name: str, *shape: int | None) -> Array:
        """A small tensor on the host, as float32."""
        entry = self.entry(name, *shape)
        stored = np.empty(entry.shape, entry.dtype.storage)
        entry.read(stored.reshape(-1).view(np.uint8))
        return entry.dtype.decode(stored).astype(np.float32)

    def vector(self, names: Sequence[str], size: int) -> Tensor:
        return self.device.asarray(np.concatenate([self.values(name, size) for name in names]), name=names[0])

    def matrix(self, names: Sequence[str], shape: Shape) -> Tensor:
        """Matrices of one shape, one below the other."""
        entries = [self.entry(name, *shape) for name in names]
        if len(types := {entry.dtype for entry in entries}) > 1:
            raise DtypeMismatch(f"{', '.join(names)} must be of one type, but are {types}")
        stacked = self.device.empty((len(names) * shape[0], shape[1]), entries[0].dtype, names[0])
        self.device.upload(
            [(stacked.buffer, i * each.nbytes, each.nbytes, each.read) for i, each in enumerate(entries)]
        )
        return stacked

    def norm(self, name: str) -> Norm:
        weight, bias = (self.vector([f"{name}.{part}"], self.description.width) for part in ("weight", "bias"))
        return Norm(weight, bias, self.description.epsilon, centered=True)

    def linear(
        self, names: Sequence[str], shape: Shape, dtype: DType, activation: str | None = None, norm: Norm | None = None
    ) -> Linear:
        weight = ops.prepare(self.matrix([f"{name}.weight" for name in names], shape), dtype)
        return Linear(weight, self.vector([f"{name}.bias" for name in names], shape[0]), activation, norm)


def load_model(description: Description, device: Device, dtype: DType) -> Model:
    used: dict[str, Entry] = {}
    file = Checkpoint(description, description.within, device, used)
    family, width = description.family, description.width
    if description.bare:
        refuse_task_head(description.folder, file.entries)
    words = file.entry(_WORDS, description.words, width)
    # The least that it could take: the table as it is stored, and the layers at two bytes a weight.
    layers = description.layers * (4 * width + 2 * description.inner_width) * width * 2
    file.entry(f"{family.layer}.{description.layers - 1}.{family.up}.weight", description.inner_width, width)
    device.require_memory(words.nbytes + layers, str(description.folder))

    places = file.values("embeddings.position_embeddings.weight", description.places, width)
    if family.token_types:
        places += file.values("embeddings.token_type_embeddings.weight", None, width)[0]
    bias = None
    if family.relative_bias:
        by_bucket = file.values(f"{family.relative_bias}.weight", _BUCKETS, description.heads)
        bias = device.asarray(by_bucket[_buckets()].T, name=family.relative_bias)
    return Model(
        description,
        dtype,
        words=file.matrix([_WORDS], words.shape),
        places=device.asarray(places, name="embeddings.position_embeddings.weight"),
        norm=file.norm("embeddings.LayerNorm"),
        relative_bias=bias,
        layers=tuple(_layer(file, index, dtype) for index in range(description.layers)),
        head=tuple(_head(description, device, used)),
        stored=used,
    )


def _layer(file: Checkpoint, index: int, dtype: DType) -> Layer:
    family, width, inner = file.description.family, file.description.width, file.description.inner_width
    at = f"{family.layer}.{index}."
    return Layer(
        qkv=file.linear([at + name for name in family.qkv], (width, width), dtype),
        mix=file.linear([at + family.mix], (width, width), dtype, norm=file.norm(at + family.mix_norm)),
        up=file.linear([at + family.up], (inner, width), dtype, file.description.activation),
        down=file.linear([at + family.down], (width, inner), dtype, norm=file.norm(at + family.down_norm)),
    )


def _head(description: Description, device: Device, used: dict[str, Entry]) -> Iterator[Linear | Norm]:
    width = description.width
    for step in description.head:
        if isinstance(step, Dense):
            if step.inputs != width:
                raise ShapeMismatch(f"{step.folder} takes vectors {step.inputs} wide, but is given {width}")
            file = Checkpoint(description, step.folder, device, used)
            weight = ops.prepare(file.matrix(["linear.weight"], (step.outputs, width)))
            yield Linear(weight, file.vector(["linear.bias"], step.outputs) if step.bias else None, step.activation)
            width = step.outputs
        else:  # a vector of unit length is one whose root mean square is 1 / sqrt(width)
            yield Norm(device.asarray(np.full(width, width**-0.5, np.float32), name="normalize"), epsilon=1e-24 / width)


def _buckets() -> Array:
    """MPNet's bucket for each distance from a query to a key, -_REACH to _REACH: exact when near, then logarithmic."""
    offsets, side = np.arange(-_REACH, _REACH + 1), _BUCKETS // 2
    distances, near = abs(offsets), side // 2
    far = near + np.log2(np.maximum(distances, near) / near) / math.log2(_REACH / near) * (side - near)
    buckets = np.where(distances < near, distances, np.minimum(far.astype(int), side - 1))
    return np.where(offsets > 0, side + buckets, buckets)
