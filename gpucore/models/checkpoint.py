"""A model's files, GGUF or Hugging Face, as one declared `Model` and one set of tensor names."""

import re
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from gpucore.core import dtypes, quants
from gpucore.core.errors import DtypeMismatch, FileFormat, ShapeMismatch, UnsupportedModel
from gpucore.formats.files import Folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.gguf_vocabulary import check_gguf_vocabulary
from gpucore.formats.safetensors import Entry
from gpucore.formats.settings import Settings
from gpucore.formats.sources import refuse_adapter
from gpucore.formats.weights import find_weights
from gpucore.models import views
from gpucore.models.config.gguf import GGUFConfig
from gpucore.models.config.huggingface import HuggingFaceConfig
from gpucore.models.family import Family
from gpucore.models.model import Model
from gpucore.models.parameters import Stored
from gpucore.models.views import FileTensor as FileTensor
from gpucore.models.views import View
from gpucore.ops.dispatch.launching import FLOATS

_WEIGHT_TYPES = frozenset((*FLOATS, *quants.QUANTIZED))
_CODES, _SCALES = "_blocks", "_scales"  # how the names of an MXFP4 tensor's two halves end, in safetensors
# In a Hugging Face folder: the towers for images and sound, and rope's table, which older versions saved.
_TOWERS = "vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio|vision_embedder"
_SPARE = rf"^({_TOWERS})\.|\.rotary_emb\.inv_freq$"
_MTP_NAMES = {  # how they start in safetensors, and what they are called within a layer
    "mtp.layers.0.": "",
    "mtp.fc.": "nextn.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "nextn.enorm.",
    "mtp.pre_fc_norm_hidden.": "nextn.hnorm.",
    "mtp.norm.": "nextn.shared_head_norm.",
}


class Tensors:
    """The tensors in some files, checked as they are asked for. Only headers are read."""

    def __init__(self, source: GGUF | Folder, within: str = "", family: Family | None = None, spare: str = "") -> None:
        """`spare` is a pattern found in the names of more tensors that may go unused."""
        self._spare = re.compile(f"{_SPARE}|{spare}" if spare else _SPARE)
        self.used: dict[str, FileTensor] = {}
        self.by_name: Mapping[str, FileTensor]
        self.is_gguf = isinstance(source, GGUF)
        if isinstance(source, GGUF):
            self._origin, self.by_name, self._spellings = str(source.path), source.tensors, {}
        else:
            self._origin, self._spellings = str(source), dict(family.tensors) if family else {}
            self.by_name = _plainly_named(find_weights(source, within), family.prefix if family else "")

    def find(self, stored: Stored) -> View | None:
        """None if it is optional and absent."""
        forms = [stored, *stored.otherwise]
        if stored.twin and not self.is_gguf:
            forms.append(stored._replace(name=stored.twin))
        for form in forms:
            if self._spelled(form.name.replace("*", "0")) in self.by_name:
                view = self._stack(form) if "*" in form.name else self._checked(form.name, form.shape)
                view = views.transposed(view) if form.transposed else view
                return view if form.rows is None else views.selected(view, form.rows)
        return None if stored.optional else self._whole(self._spelled(stored.name))

    def name_mtp_as_layer(self, layer: int) -> None:
        """Let the tensors for multi-token prediction be found as GGUF has them: in one more layer, with this index."""

        def renamed(name: str) -> str:
            for start, within in _MTP_NAMES.items():
                if name.startswith(start):
                    return f"layers.{layer}.{within}{name.removeprefix(start)}"
            return name

        self.by_name = {renamed(name): tensor for name, tensor in self.by_name.items()}

    def _stack(self, stored: Stored) -> View:
        count, *shape = stored.shape
        parts = [self._checked(stored.name.replace("*", str(index)), shape) for index in range(count or 0)]
        if odd := next((part for part in parts if part.dtype is not parts[0].dtype), None):
            raise DtypeMismatch(f"{odd.name} in {odd.path} is {odd.dtype}, but {parts[0].name} is {parts[0].dtype}")
        return views.stacked(parts)

    def _checked(self, name: str, shape: Sequence[int | None]) -> View:
        name = self._spelled(name)
        tensor = self._microscaled(name) if name.endswith(_CODES) else self._whole(name)
        if tensor.dtype not in _WEIGHT_TYPES:
            error = UnsupportedModel if self.is_gguf else DtypeMismatch
            raise error(f"{name} in {tensor.path} is {tensor.dtype}, which is no type for weights")
        sizes = zip(shape, (*tensor.shape, 0, 0), strict=False)
        wanted = tuple(max(has, 1) if size is None else size for size, has in sizes)
        if _squeezed(tensor.shape) != _squeezed(wanted) or not all(wanted):
            mismatch = FileFormat if self.is_gguf else ShapeMismatch
            raise mismatch(f"{name} in {tensor.path} has the shape {tensor.shape}, but the settings call for {wanted}")
        return tensor._replace(shape=wanted)

    def _microscaled(self, name: str) -> View:
        codes, scales = self._whole(name), self._whole(name.removesuffix(_CODES) + _SCALES)
        if {codes.dtype, scales.dtype} != {dtypes.uint8} or not scales.shape or codes.shape != (*scales.shape, 16):
            raise FileFormat(f"{codes.name} and {scales.name} in {codes.path} are not the codes and scales of MXFP4")
        return views.microscaled(codes, scales)

    def _whole(self, name: str) -> View:
        if name not in self.by_name:
            raise FileFormat(f"the tensor {name} is missing from {self._origin}")
        self.used[name] = self.by_name[name]
        return View.of(self.by_name[name])

    def refuse_unused(self, architecture: str) -> None:
        if unused := [name for name in self.by_name if name not in self.used and not self._spare.search(name)]:
            raise UnsupportedModel(
                f"{self._origin} has the tensor {min(unused)}, which gpucore's {architecture} cannot use"
            )

    def _spelled(self, name: str) -> str:
        return spelled(name, self._spellings)


def spelled(name: str, spellings: Mapping[str, str]) -> str:
    """GGUF's name for a tensor, as a family spells it in safetensors.

    A spelling for all that follows the layer's number comes before those for its parts.
    """
    parts = name.split(".")
    if (within_layer := ".".join(parts[2:])) in spellings:
        parts[2:] = [within_layer]
    return ".".join([spellings.get(part, part) for part in parts])


@attrs.frozen(eq=False)
class Checkpoint:
    """Every setting has been understood or refused. No weights have been opened, or fetched from a hub."""

    source: GGUF | Folder
    within: str  # the subfolder, in a Folder
    family: Family
    model: Model  # as it is declared

    @classmethod
    def of(
        cls,
        source: GGUF | Folder,
        within: str = "",
        settings: Settings | None = None,
        *,
        causal: bool,
        context: int | None = None,
    ) -> Self:
        """`causal` asks for a decoder, or else an encoder. A folder's `settings` take the place of its config.json.

        `context` is the length that the user asked for, by which some families choose their rope.
        """
        config: GGUFConfig | HuggingFaceConfig
        if isinstance(source, GGUF):
            config = GGUFConfig(source, causal=causal)
        else:
            refuse_adapter(source, within)
            settings = settings or Settings.read(source, within, "config.json")
            generation = Settings.read(source, within, "generation_config.json", rare=True) if causal else None
            config = HuggingFaceConfig(settings, causal=causal, generation=generation)
        config.context = context or 0
        model = config.family.build(config)
        config.refuse_unread(model.architecture)
        if causal and isinstance(source, GGUF):  # its tokenizer is built only while the weights go up
            check_gguf_vocabulary(source)
        return cls(source, within, config.family, model)

    def open_tensors(self) -> Tensors:
        return Tensors(self.source, self.within, self.family, self.model.architecture.spare)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Formats differ in their axes of size 1, which change no byte."""
    return [size for size in shape if size != 1]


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
