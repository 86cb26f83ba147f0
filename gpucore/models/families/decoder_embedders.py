"""Embedders with a decoder's layers: Qwen3-Embedding, which stays causal, and EmbeddingGemma, which looks both ways."""

from typing import Any

import attrs

from gpucore.models.blocks import Scope
from gpucore.models.config import Config
from gpucore.models.encoder import EncoderModel, Step, two_sided
from gpucore.models.families import gemma3, qwen
from gpucore.models.model import Model


def build_qwen3(config: Config) -> EncoderModel:
    return _without_head(qwen.QWEN3.build(config))


def build_gemma(config: Config) -> EncoderModel:
    architecture = gemma3.architecture_of(config)
    if config.is_gguf or config.get("use_bidirectional_attention", bool, False):
        windows = tuple(window and two_sided(window) for window in architecture.windows)
        architecture = attrs.evolve(architecture, causal=False, windows=windows)

    # The converter keeps the two Dense modules only if it is asked to.
    dense, width = [], architecture.width
    for name in filter(lambda name: config.has_tensor(f"{name}.weight"), ("dense_2", "dense_3")):
        config.expect(f"{name}_feat_in", width)
        outputs = config.count(f"{name}_feat_out")
        dense.append(Step(Scope(architecture).projection({name: outputs}, width, "none"), outputs))
        width = outputs
    return _without_head(gemma3.declare(config, architecture), dense=lambda: tuple(dense))


def _without_head(decoder: Model, **more: Any) -> EncoderModel:
    """Decoders are trained in bfloat16, and their residual streams reach far beyond float16's range."""
    architecture = attrs.evolve(decoder.architecture, spare=r"^output\.weight$")
    final_norm = Scope(architecture).norm("output_norm")
    return EncoderModel(
        architecture, decoder.embedding, decoder.layers, final_norm=final_norm, takes_float16=False, **more
    )


QWEN3_EMBEDDING = attrs.evolve(qwen.QWEN3, build=build_qwen3, causal=False, tokenizer="Qwen2Tokenizer")
EMBEDDING_GEMMA = attrs.evolve(
    gemma3.GEMMA3,
    build=build_gemma,
    causal=False,
    architecture="gemma-embedding",
    wrappers=(),
    tokenizer="GemmaTokenizer",
)
