"""Tiny models with random weights, as Hugging Face folders. Each family's own declaration says what tensors it has."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.formats import safetensors
from gpucore.formats.sources import open_model
from gpucore.models.checkpoint import Checkpoint, spelled
from gpucore.models.parameters import Computed, Matrix, Stored
from gpucore.ops.dispatch.operands import leaves

# Byte-level BPE writes each of the 256 bytes as one of these characters.
_TOKENS = [*map(chr, (*range(33, 127), *range(161, 173), *range(174, 324))), "<s>", "</s>"]
_SIZES = {
    "vocab_size": len(_TOKENS),
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}


def write_model(folder: Path, settings: Mapping[str, Any], *, causal: bool) -> Path:
    """`settings` are the keys of config.json, beside the sizes that all of these models share."""
    (folder / "config.json").write_text(json.dumps(_SIZES | dict(settings)))
    _write_tokenizer(folder)
    checkpoint = Checkpoint.of(open_model(folder), causal=causal)
    placeholders = [leaf for leaf in leaves(checkpoint.model) if isinstance(leaf, Matrix | Computed)]
    required = [part for placeholder in placeholders for part in placeholder.parts if not part.optional]
    rng = np.random.default_rng(0)
    tensors = {spelled(part.name, checkpoint.family.tensors): _random(part, rng) for part in required}
    safetensors.write(folder / "model.safetensors", tensors)
    return folder


def write_embedder(folder: Path) -> Path:
    """A BERT whose tokens are averaged and then normalised, as in most sentence-transformers models."""
    kinds = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    pooling = {"word_embedding_dimension": _SIZES["hidden_size"], "pooling_mode_mean_tokens": True}
    (folder / "pooling" / "config.json").write_text(json.dumps(pooling))
    return write_model(folder, {"model_type": "bert"}, causal=False)


def _random(stored: Stored, rng: np.random.Generator) -> Array:
    """Of a size that keeps activations near 1."""
    shape = [size or 1 for size in stored.shape]
    if stored.name.endswith("norm.weight"):
        return rng.uniform(0.5, 1.5, shape).astype(np.float32)
    return rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


def _write_tokenizer(folder: Path) -> None:
    ids = {token: index for index, token in enumerate(_TOKENS)}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in _TOKENS[-2:]],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
