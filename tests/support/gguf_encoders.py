"""Encoders in GGUF, laid out as llama.cpp's converter writes them. Nothing here needs torch."""

import base64
import json

import gguf
import numpy as np

from gpucore.formats.safetensors import Safetensors
from gpucore.formats.tokenizer_files import steps_of
from gpucore.formats.vocabulary import Kind
from support.gguf_models import write_file

_POOLINGS = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
_DISTILBERT = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}


def write_gguf_encoder(folder, path, quant="F32", metadata=None):
    """Convert a BERT, DistilBERT, RoBERTa or XLM-R folder of `encoder_models.write_model`, and return `path`.

    `quant` is the type of the matrices. `metadata` adds or replaces keys, and None as a value removes one.
    """
    config = {_DISTILBERT.get(key, key): value for key, value in _read(folder / "config.json").items()}
    unused_places = config["pad_token_id"] + 1 if config["model_type"].endswith(("roberta", "camembert")) else 0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    file, tensors = Safetensors.open(folder / "model.safetensors"), {}
    for source, entry in file.entries.items():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        values = entry.dtype.decode(file.array(source)).astype(np.float32)
        values = values[unused_places:] if name == "position_embd.weight" else values
        kind = "F32" if values.ndim == 1 or name.startswith(("position_embd", "token_types")) else quant
        tensors[name] = gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind]), kind
    settings = {
        "general.architecture": "bert",
        "bert.block_count": config["num_hidden_layers"],
        "bert.context_length": config["max_position_embeddings"] - unused_places,
        "bert.embedding_length": config["hidden_size"],
        "bert.feed_forward_length": config["intermediate_size"],
        "bert.attention.head_count": config["num_attention_heads"],
        "bert.attention.layer_norm_epsilon": config.get("layer_norm_eps", 1e-12),
        "bert.attention.causal": False,
        "bert.pooling_type": int(_POOLINGS[_read(folder / "1_Pooling/config.json")["pooling_mode"]]),
        "tokenizer.ggml.token_type_count": config.get("type_vocab_size", 1),
    }
    return write_file(path, settings | vocabulary_of(_read(folder / "tokenizer.json")) | (metadata or {}), tensors)


def vocabulary_of(file):
    """The metadata for a tokenizer.json that has a BertProcessing or RobertaProcessing step."""
    model = file["model"]
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        keys = {"model": "t5", "pre": "default", "scores": scores, "add_space_prefix": True}
        for step in steps_of(file, "normalizer"):
            keys["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
    elif model["type"] == "BPE":
        tokens = sorted(model["vocab"], key=model["vocab"].get)
        keys = {"model": "gpt2", "pre": "roberta-bpe", "merges": model["merges"]}
    else:
        tokens = sorted(model["vocab"], key=model["vocab"].get)
        tokens = [token[2:] if token.startswith("##") else "▁" + token for token in tokens]
        keys = {"model": "bert", "pre": "bert-bge", "normalizer.lowercase": file["normalizer"]["lowercase"]}
    kinds = [int(Kind.NORMAL)] * len(tokens)
    for token in file["added_tokens"]:
        tokens[token["id"]], kinds[token["id"]] = token["content"], int(Kind.CONTROL)
    (_, first), (_, last) = file["post_processor"]["cls"], file["post_processor"]["sep"]
    keys |= {"tokens": tokens, "token_type": kinds, "add_bos_token": True, "add_eos_token": True}
    keys |= {"bos_token_id": first, "eos_token_id": last, "seperator_token_id": last}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _read(path):
    return json.loads(path.read_text())
