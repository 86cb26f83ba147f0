"""Small decoders with random weights, laid out as `transformers` saves them. Nothing here needs torch."""

import json
import tempfile
from pathlib import Path

import numpy as np

from gpucore import dtypes
from gpucore.formats import safetensors
from gpucore.formats.gguf import GGUF
from gpucore.formats.pretokenizers import PRE_TOKENIZERS
from gpucore.formats.vocabulary import Kind
from support.gguf_models import as_transformers, write_random

_DTYPES = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
SPACES_IN = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}


def write_decoder_folder(folder, model, dtype="F32", *, shards=1, **options):
    """The twin of `write_random(path, model, dtype, **options)`: the same weights, vocabulary and chat template.

    Only in F32 are they the very same, since GGUF keeps its vectors in that type.
    """
    folder, stored = Path(folder), _DTYPES[dtype]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        path = write_random(Path(scratch, "twin.gguf"), model, dtype, **options)
        config, weights = as_transformers(path)
        write_tokenizer(folder, path)
    _write_json(folder / "config.json", config | {"bos_token_id": 1, "eos_token_id": 2, "dtype": stored.name})
    _write_json(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": [2, 4]})

    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    homes = {name: files[at % shards] if shards > 1 else "model.safetensors" for at, name in enumerate(weights)}
    for file in set(homes.values()):
        tensors = {
            name: safetensors.Pieces(values.shape, stored, [stored.encode(np.ascontiguousarray(values))])
            for name, values in weights.items()
            if homes[name] == file
        }
        safetensors.write(folder / file, tensors)
    if shards > 1:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
    return folder


def write_tokenizer(folder, path):
    """Write tokenizer.json and tokenizer_config.json for the vocabulary in a GGUF file."""
    metadata = GGUF.open(path).metadata
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, kinds = keys["tokens"], keys["token_type"].tolist()
    bos, eos = tokens[keys["bos_token_id"]], tokens[keys["eos_token_id"]]
    whole = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    file = _sentencepiece(keys) if keys["model"] == "llama" else _byte_level(keys)
    file["model"] |= {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}}
    file["added_tokens"] = [
        added_token(index, tokens[index], special=kind != Kind.USER_DEFINED)
        for index, kind in enumerate(kinds)
        if kind in whole
    ]
    file["post_processor"] = template([(bos, keys["bos_token_id"])]) if keys.get("add_bos_token") else BYTE_LEVEL
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    _write_json(folder / "tokenizer.json", {"version": "1.0", **file})
    _write_json(folder / "tokenizer_config.json", config | {"chat_template": metadata.get("tokenizer.chat_template")})
    return folder


def added_token(index, text, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": index, "content": text, **unset, **flags}


def template(before, after=()):
    """A post-processor that puts tokens, each a text and an id, round a text."""
    opening, closing = ([{"SpecialToken": {"id": text, "type_id": 0}} for text, _ in side] for side in (before, after))
    first, second = ([*opening, {"Sequence": {"id": name, "type_id": 0}}, *closing] for name in "AB")
    special = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in (*before, *after)}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _byte_level(keys):
    pre = PRE_TOKENIZERS[keys["pre"]]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    return {
        "model": {"merges": keys["merges"], "ignore_merges": pre.whole_words},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]},
        "decoder": BYTE_LEVEL,
    }


def _sentencepiece(keys):
    """As Llama 2's file has it, or without the leading space Gemma's."""
    tokens, known, prefixed = keys["tokens"], set(keys["tokens"]), keys.get("add_space_prefix", True)
    ranked = [tokens[at] for at in np.argsort(-keys["scores"], kind="stable") if keys["token_type"][at] == Kind.NORMAL]
    halves = ([token[:cut], token[cut:]] for token in ranked for cut in range(len(token) - 1, 0, -1))
    prepend, strip = {"type": "Prepend", "prepend": "▁"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spaces_out = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoders = [spaces_out, {"type": "ByteFallback"}, {"type": "Fuse"}, *[strip] * prefixed]
    return {
        "model": {"merges": list(filter(known.issuperset, halves)), "byte_fallback": True, "unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": [prepend, SPACES_IN]} if prefixed else SPACES_IN,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _write_json(path, value):
    path.write_text(json.dumps(value))
