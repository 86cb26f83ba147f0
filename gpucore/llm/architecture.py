"""What a GGUF file says about its decoder, checked against its tensors before anything is allocated."""

import math
from collections.abc import Iterator
from typing import Self

import attrs

from gpucore.core import quants
from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.core.tensor import Shape
from gpucore.formats.gguf import GGUF
from gpucore.llm.rope import DIVISORS, plain_rope, scaled_rope
from gpucore.llm.settings import Settings
from gpucore.ops import Rope
from gpucore.ops.launching import FLOATS


@attrs.frozen(kw_only=True)
class Family:
    """How a dense decoder differs from the plainest one. Biases and tied embeddings show in a file's tensors."""

    interleaved_rope: bool = False
    activation: str = "silu"
    qk_norm: bool = False
    branch_norms: bool = False  # after attention and the feed-forward, before each joins the residual
    scaled_embeddings: bool = False  # by the square root of the width
    global_every: int = 1  # every layer but each nth has a sliding window, and a rope of its own
    wide_scale_at: int = 0  # with this many layers, scores are scaled for `width / heads`, not for the head size


FAMILIES = {
    "llama": Family(interleaved_rope=True),
    "qwen2": Family(),
    "qwen3": Family(qk_norm=True),
    "gemma3": Family(
        activation="gelu_tanh",
        qk_norm=True,
        branch_norms=True,
        scaled_embeddings=True,
        global_every=6,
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
            window=settings.count("attention.sliding_window", 0) if family.global_every > 1 else 0,
            logit_cap=settings.number("final_logit_softcapping", 0),
        )
        architecture._check_heads(settings)
        architecture._check_tensors(file)
        return architecture

    @property
    def attention_scale(self) -> float:
        wide = self.layers == self.family.wide_scale_at
        return 1 / math.sqrt(self.width / self.heads if wide else self.head_size)

    def window_of(self, layer: int) -> int:
        return self.window if (layer + 1) % self.family.global_every else 0

    def ropes(self, file: GGUF) -> tuple[Rope, Rope]:
        """For the layers without a window, and with one. Their frequencies are arrays."""
        settings, layout = Settings(file), (self.head_size, self.family.interleaved_rope)
        local = plain_rope(settings.number("rope.freq_base_swa", 1e4), *layout)
        return scaled_rope(settings, plain_rope(settings.number("rope.freq_base", 1e4), *layout)), local

    def _check_heads(self, settings: Settings) -> None:
        path, size = settings.file.path, self.head_size
        if self.heads % self.kv_heads or size % 2 or not size:
            raise FileFormat(f"{path} cannot have {self.heads} heads of {size} over {self.kv_heads} KV heads")
        for key in ("attention.value_length", "rope.dimension_count"):
            if (value := settings.count(key, size)) != size:
                raise UnsupportedModel(f"{key} is {value} in {path}; gpucore needs it to be the head size, {size}")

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
