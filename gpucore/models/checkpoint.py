"""A model's files, GGUF or Hugging Face, as one declared `Model` and one set of tensor names."""

import re
from collections.abc import Mapping
from typing import Self, TypeAlias

import attrs

from gpucore.core import quants
from gpucore.core.errors import DtypeMismatch, FileFormat, ShapeMismatch, UnsupportedModel
from gpucore.formats.files import Folder
from gpucore.formats.gguf import GGUF, GGUFTensor
from gpucore.formats.safetensors import Entry
from gpucore.formats.settings import Settings
from gpucore.formats.sources import refuse_adapter
from gpucore.formats.weights import find_weights
from gpucore.models.config.gguf import GGUFConfig
from gpucore.models.config.huggingface import HuggingFaceConfig
from gpucore.models.family import Family
from gpucore.models.model import Model
from gpucore.models.parameters import Stored
from gpucore.ops.dispatch.launching import FLOATS

FileTensor: TypeAlias = GGUFTensor | Entry

_WEIGHT_TYPES = frozenset((*FLOATS, *quants.QUANTIZED))
# In a Hugging Face folder: a vision tower, and rope's table, which older versions saved.
_SPARE = re.compile(r"^(vision_tower|multi_modal_projector)\.|\.rotary_emb\.inv_freq$")


class Tensors:
    """The tensors in some files, checked as they are asked for. Only headers are read."""

    def __init__(self, source: GGUF | Folder, within: str = "", family: Family | None = None) -> None:
        self.used: dict[str, FileTensor] = {}
        self.by_name: Mapping[str, FileTensor]
        self.is_gguf = isinstance(source, GGUF)
        if isinstance(source, GGUF):
            self._origin, self.by_name, self._spellings = str(source.path), source.tensors, {}
        else:
            self._origin, self._spellings = str(source), dict(family.tensors) if family else {}
            self.by_name = _plainly_named(find_weights(source, within), family.prefix if family else "")

    def find(self, stored: Stored) -> FileTensor | None:
        """None if it is optional and absent."""
        name = self._spelled(stored.name)
        if name not in self.by_name and not self.is_gguf and self._spelled(stored.twin) in self.by_name:
            name = self._spelled(stored.twin)
        if (tensor := self.by_name.get(name)) is None:
            if stored.optional:
                return None
            raise FileFormat(f"the tensor {name} is missing from {self._origin}")
        if tensor.dtype not in _WEIGHT_TYPES:
            error = UnsupportedModel if self.is_gguf else DtypeMismatch
            raise error(f"{name} in {tensor.path} is {tensor.dtype}, which is no type for weights")
        sizes = zip(stored.shape, (*tensor.shape, 0, 0), strict=False)
        wanted = tuple(max(has, 1) if size is None else size for size, has in sizes)
        if tensor.shape != wanted or not all(wanted):
            mismatch = FileFormat if self.is_gguf else ShapeMismatch
            raise mismatch(f"{name} in {tensor.path} has the shape {tensor.shape}, but the settings call for {wanted}")
        self.used[name] = tensor
        return tensor

    def refuse_unused(self, architecture: str) -> None:
        if unused := [name for name in self.by_name if name not in self.used and not _SPARE.search(name)]:
            raise UnsupportedModel(
                f"{self._origin} has the tensor {min(unused)}, which gpucore's {architecture} cannot use"
            )

    def _spelled(self, name: str) -> str:
        return ".".join([self._spellings.get(part, part) for part in name.split(".")]) if self._spellings else name


@attrs.frozen(eq=False)
class Checkpoint:
    """Every setting has been understood or refused. No weights have been opened, or fetched from a hub."""

    source: GGUF | Folder
    within: str  # the subfolder, in a Folder
    family: Family
    model: Model  # as it is declared

    @classmethod
    def of(cls, source: GGUF | Folder, within: str = "", settings: Settings | None = None, *, causal: bool) -> Self:
        """`causal` asks for a decoder, or else an encoder. A folder's `settings` take the place of its config.json."""
        config: GGUFConfig | HuggingFaceConfig
        if isinstance(source, GGUF):
            config = GGUFConfig(source, causal=causal)
        else:
            refuse_adapter(source, within)
            config = HuggingFaceConfig(settings or Settings.read(source, within, "config.json"), causal=causal)
        model = config.family.build(config)
        config.refuse_unread(model.architecture)
        return cls(source, within, config.family, model)

    def open_tensors(self) -> Tensors:
        return Tensors(self.source, self.within, self.family)


def _plainly_named(entries: Mapping[str, Entry], prefix: str) -> dict[str, Entry]:
    """Without the `prefix`, and without TensorFlow's names for a norm's tensors, which the first BERTs have."""
    named: dict[str, Entry] = {}
    start = re.compile(f"^{prefix}")
    for name, entry in entries.items():
        plain = start.sub("", name).replace("LayerNorm.gamma", "LayerNorm.weight")
        plain = plain.replace("LayerNorm.beta", "LayerNorm.bias")
        if named.setdefault(plain, entry) is not entry:
            raise FileFormat(f"{entry.path} has both {named[plain].name} and {name}, which name the same tensor")
    return named
