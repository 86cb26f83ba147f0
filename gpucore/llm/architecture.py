"""What a GGUF file says about its decoder, checked against its tensors before anything is allocated."""

import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from gpucore.core import quants
from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.core.tensor import Shape
from gpucore.formats.gguf import GGUF
from gpucore.formats.metadata import Section
from gpucore.llm.rope import DIVISORS, base_of, plain_rope, scaled_rope
from gpucore.llm.settings import Settings
from gpucore.ops import Rope
from gpucore.ops.launching import FLOATS

# Keys under the architecture's name for what gpucore does not implement, each with the values that turn it off.
_OFF = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "logit_scale": (1, 0),
    "embedding_scale": (1, 0),
    "residual_scale": (1, 0),
    "nextn_predict_layers": (0,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
# Those that may go unread. Any other that does is refused.
_HARMLESS = (
    "vocab_size",  # the tensors are checked against the tokens themselves
    "expert_*",  # there are no experts
    "attention.layer_norm_epsilon",  # every norm is RMS
    "rope.scaling.finetuned", "rope.scaling.original_context_length",  # history, unless the scaling reads it
    "rope.dimension_sections",  # the axes of an image, which have one position in text
    "vision.*", "mm.*",  # an image encoder
    "pooling_type", "classifier.*",  # for outputs other than the next token
)  # fmt: skip
# Other prefixes under which llama.cpp finds changes to the computation. The rest only describe a file.
_EXTENSIONS = "prism.", "adapter.", "xielu."
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


@attrs.frozen(kw_only=True)
class Family:
    """How a dense decoder differs from the plainest one. Biases and tied embeddings show in a file's tensors."""

    interleaved_rope: bool = False
    activation: str = "silu"
    qk_norm: bool = False
    branch_norms: bool = False  # after attention and the feed-forward, before each joins the residual
    scaled_embeddings: bool = False  # by the square root of the width
    # Given a sliding window and no pattern, every layer but each nth has it. 0 is all layers; None, no telling which.
    global_every: int | None = None
    local_rope_base: float = 0  # if set, layers with a window have a rope of their own, which is never scaled
    harmless: tuple[str, ...] = ()  # more keys that may go unread
    wide_scale_at: int = 0  # with this many layers, scores are scaled for `width / heads`, not for the head size


FAMILIES = {
    "llama": Family(interleaved_rope=True, global_every=0),
    "qwen2": Family(harmless=("use_parallel_residual",)),  # early converters wrote that, untruly
    "qwen3": Family(qk_norm=True),
    "gemma3": Family(
        activation="gelu_tanh",
        qk_norm=True,
        branch_norms=True,
        scaled_embeddings=True,
        global_every=6,
        local_rope_base=1e4,
        wide_scale_at=62,
    ),
}


@attrs.frozen(kw_only=True, eq=False)
class Architecture:
    name: str
    family: Family
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_context: int
    epsilon: float
    window: int  # of the local layers
    local_layers: frozenset[int] = frozenset()
    logit_cap: float  # 0 for none

    @classmethod
    def of(cls, file: GGUF) -> Self:
        settings = Settings(file)
        if settings.architecture not in FAMILIES:
            raise UnsupportedModel(f"{file.path}: {suggest('architecture', settings.architecture, FAMILIES)}")
        if settings.count("expert_count", 0):
            raise UnsupportedModel(f"{file.path} is a mixture of experts; gpucore runs dense models")
        family = FAMILIES[settings.architecture]
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        architecture = cls(
            name=settings.architecture,
            family=family,
            layers=settings.count("block_count"),
            width=width,
            feed_forward=settings.count("feed_forward_length"),
            heads=heads,
            kv_heads=settings.count("attention.head_count_kv", heads),
            head_size=settings.count("attention.key_length", width // heads),
            vocabulary=len(file.get("tokenizer.ggml.tokens", list)),
            trained_context=settings.count("context_length"),
            epsilon=settings.number("attention.layer_norm_rms_epsilon"),
            window=settings.count(_WINDOW, 0),
            logit_cap=settings.number("final_logit_softcapping", 0),
        )
        architecture._check_heads(settings)
        architecture._check_tensors(file)
        architecture = attrs.evolve(architecture, local_layers=architecture._local_layers(settings))
        architecture._check_the_rest(settings)
        return architecture

    @property
    def attention_scale(self) -> float:
        wide = self.layers == self.family.wide_scale_at
        return 1 / math.sqrt(self.width / self.heads if wide else self.head_size)

    def window_of(self, layer: int) -> int:
        return self.window if layer in self.local_layers else 0

    def ropes(self, file: GGUF) -> tuple[Rope, Rope]:
        """For the layers without a window, and with one. Their frequencies are arrays."""
        return self._ropes(Settings(file))

    def _ropes(self, settings: Settings) -> tuple[Rope, Rope]:
        layout = self.head_size, self.family.interleaved_rope
        scaled = scaled_rope(settings, plain_rope(base_of(settings), *layout))
        local_base = settings.number("rope.local.freq_base", self.family.local_rope_base)  # Ollama's name
        local_base = settings.number("rope.freq_base_swa", local_base)
        return scaled, plain_rope(local_base, *layout) if local_base else scaled

    def _local_layers(self, settings: Settings) -> frozenset[int]:
        """The pattern is a flag for each layer, or a period that ends in a global layer."""
        path = settings.file.path
        if settings.is_array(_PATTERN):
            flags = settings.get(_PATTERN, np.ndarray)
            if len(flags) != self.layers:
                raise FileFormat(f"{path} has {self.layers} layers, but {len(flags)} entries in {self.name}.{_PATTERN}")
            return frozenset(np.flatnonzero(flags).tolist())
        period = settings.get(_PATTERN, int, self.family.global_every)
        if period is not None:
            return frozenset(layer for layer in range(self.layers) if not period or (layer + 1) % period)
        if 0 < self.window < self.trained_context:
            raise UnsupportedModel(f"{path} has {self.name}.{_WINDOW}, but no {_PATTERN} to say in which layers")
        return frozenset()

    def _check_the_rest(self, settings: Settings) -> None:
        self._ropes(settings)
        for key, values in _OFF.items():
            settings.expect(key, *values)
        settings.expect("attention.scale", float(np.float32(self.attention_scale)), 0)
        settings.refuse_unread(_HARMLESS + self.family.harmless)
        for prefix in _EXTENSIONS:
            Section(settings.file, prefix).refuse_unread()

    def _check_heads(self, settings: Settings) -> None:
        path, size = settings.file.path, self.head_size
        if self.heads % self.kv_heads or size % 2 or not size:
            raise FileFormat(f"{path} cannot have {self.heads} heads of {size} over {self.kv_heads} KV heads")
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings.expect(key, size, 0)
            settings.expect(f"{key}_swa", size, 0)

    def _tensors(self) -> Iterator[tuple[str, Shape, bool]]:
        """Each tensor's name and shape, and whether a file must have it."""
        width, size = self.width, self.head_size
        yield "token_embd.weight", (self.vocabulary, width), True
        yield "output.weight", (self.vocabulary, width), False
        yield "output_norm.weight", (width,), True
        yield DIVISORS, (size // 2,), False
        matrices = {
            "attn_q": (self.heads * size, width),
            "attn_k": (self.kv_heads * size, width),
            "attn_v": (self.kv_heads * size, width),
            "attn_output": (width, self.heads * size),
            "ffn_gate": (self.feed_forward, width),
            "ffn_up": (self.feed_forward, width),
            "ffn_down": (width, self.feed_forward),
        }
        norms = {"attn_norm": width, "ffn_norm": width}
        norms |= {"attn_q_norm": size, "attn_k_norm": size} if self.family.qk_norm else {}
        norms |= {"post_attention_norm": width, "post_ffw_norm": width} if self.family.branch_norms else {}
        for layer in range(self.layers):
            for name, shape in matrices.items():
                yield f"blk.{layer}.{name}.weight", shape, True
                yield f"blk.{layer}.{name}.bias", shape[:1], False
            for name, length in norms.items():
                yield f"blk.{layer}.{name}.weight", (length,), True

    def _check_tensors(self, file: GGUF) -> None:
        unused = dict(file.tensors)
        for name, shape, required in self._tensors():
            tensor = unused.pop(name, None)
            if tensor is None:
                if required:
                    raise FileFormat(f"{file.path} lacks the tensor {name}")
            elif tensor.shape != shape or not all(shape):
                raise FileFormat(f"{name} in {file.path} has the shape {tensor.shape}, but its metadata says {shape}")
            elif tensor.dtype not in (*FLOATS, *quants.QUANTIZED):
                raise UnsupportedModel(f"{name} in {file.path} is {tensor.dtype}, which is no type for weights")
        if unused:
            raise UnsupportedModel(f"{file.path} has the tensor {min(unused)}, which gpucore's {self.name} cannot use")
