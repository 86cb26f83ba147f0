"""GGUF models for tests and benchmarks, laid out as llama.cpp's converter lays them out.

A model is described by its `transformers` configuration, as a plain dict, which is kept in the file. So
`reference_model` can turn any file written here back into a float32 `transformers` model of the very same weights.
Only that and `write_transformers` need torch.

As a script: PYTHONPATH=tests python tests/support/gguf_models.py llama-8b Q4_K_M OUT.gguf
"""

import itertools
import json
import os
import string
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from gpucore.formats.gguf import GGUF
from support.random_weights import RandomWeights, Repeating, type_of

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3"}
CHATML = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Values for `rope=`, with original contexts short enough that a few dozen tokens show the scaling.
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def _config(kind, width, ff, layers, heads, kv_heads, head, vocabulary, context, base, *, tied, window=None, rope=()):
    config = {
        "model_type": kind,
        "hidden_size": width,
        "intermediate_size": ff,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5 if ARCHITECTURES[kind] == "llama" else 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": base, **dict(rope)},
        "sliding_window": window,
        "tie_word_embeddings": tied,
    }
    if kind == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": 1e4}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
        config["query_pre_attn_scalar"] = head
    return config


_LLAMA3 = ROPE_SCALINGS["llama3"] | {"original_max_position_embeddings": 8192}
# Columns: width, feed-forward width, layers, heads, KV heads, head size, vocabulary, context, rope base.
TINY = {
    "llama": _config("llama", 256, 512, 2, 4, 2, 64, 512, 512, 5e5, tied=False),
    "mistral": _config("mistral", 256, 768, 2, 8, 2, 64, 512, 512, 1e6, tied=False),
    "smollm": _config("llama", 192, 512, 2, 3, 1, 64, 512, 512, 1e5, tied=True),  # too narrow for 256-wide blocks
    "qwen2": _config("qwen2", 256, 512, 2, 4, 2, 64, 512, 512, 1e6, tied=False),
    "qwen3": _config("qwen3", 256, 512, 2, 4, 2, 128, 512, 512, 1e6, tied=True),
    "gemma3": _config("gemma3_text", 256, 512, 7, 2, 1, 256, 512, 512, 1e6, tied=True, window=8),
}
FULL_SIZE = {
    "llama-8b": _config("llama", 4096, 14336, 32, 32, 8, 128, 128256, 131072, 5e5, tied=False, rope=_LLAMA3),
    "llama-1b": _config(
        "llama", 2048, 8192, 16, 32, 8, 64, 128256, 131072, 5e5, tied=True, rope=_LLAMA3 | {"factor": 32.0}
    ),
    "smollm-135m": _config("llama", 576, 1536, 30, 9, 3, 64, 49152, 8192, 1e5, tied=True),
    "qwen2.5-7b": _config("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 32768, 1e6, tied=False),
    "qwen3-4b": _config("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, 40960, 1e6, tied=True),
    "gemma3-1b": _config("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, 32768, 1e6, tied=True, window=512),
}


def write_random(path, model, types="F32", *, seed=0, rope=None, metadata=None, split=0, **changes):
    """Write a model with random weights and a generated vocabulary, and return its path.

    `model` is a key of TINY or FULL_SIZE, and `changes` edit its configuration (`num_hidden_layers=2`). `types` is
    one type for every matrix ("F16", "q6_k", "iq2_xs" or a DType), a llama-quantize recipe ("Q4_K_M", "Q5_K_M",
    "IQ4_XS", "IQ2_M"), or a function from a tensor's name to a type. As there, rows that are not whole blocks of
    256 get a type with blocks of 32. `rope` is a key of ROPE_SCALINGS. `metadata` adds or replaces keys, and None
    as a value removes one. `split` is the most tensors a file; the first part's path is returned.

    Activations and logits have a deviation near 1, so any token may come next, the end of the turn included.
    """
    config = json.loads(json.dumps((TINY | FULL_SIZE)[model] | changes))
    if rope:
        _rope(config).update(ROPE_SCALINGS[rope])
    weights = RandomWeights(seed)
    tensors = {}
    for name, (_, shape) in _layout(config).items():
        if len(shape) == 1:
            tensors[name] = weights.vector(shape, mean=1.0 if "norm" in name else 0.0), "F32"
        else:
            kind = type_of(name, shape, config, types)
            tensors[name] = weights.matrix(shape, kind), kind
    # Without mixed signs here, a model with tied embeddings would only repeat its last token.
    tensors["output_norm.weight"][0][::2] *= -1
    return _write(path, config, tensors, generated_vocabulary(config) | (metadata or {}), split)


def write_transformers(path, model, types="F32", *, vocabulary=None):
    """Write a `transformers` model in any type that `gguf.quants` encodes, and return its path.

    `vocabulary` comes from `read_vocabulary`; the default is a generated one.
    """
    config, state = json.loads(model.config.to_json_string(use_diff=False)), model.state_dict()
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    tensors = {}
    for name, (source, shape) in _layout(config).items():
        kind = "F32" if len(shape) == 1 else type_of(name, shape, config, types)
        values = _convert(name, state[source].detach().float().numpy(), config, to_gguf=True)
        tensors[name] = gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind]), kind
    return _write(path, config, tensors, vocabulary or generated_vocabulary(config))


def as_transformers(path):
    """The configuration and float32 tensors of a file written here, as `transformers` names and orders them."""
    file = GGUF.open(path)
    config = json.loads(file.metadata["transformers.config"])
    state = {}
    for name, (source, _) in _layout(config).items():
        tensor = file.tensors[name]
        if tensor.dtype.quantized:  # by the gguf package, so that a mistake of ours cannot cancel out
            values = gguf.quants.dequantize(tensor.data(), gguf.GGMLQuantizationType[tensor.dtype.name.upper()])
        else:
            values = tensor.values()
        state[source] = _convert(name, values, config, to_gguf=False)
    return config, state


def reference_model(path):
    """The float32 `transformers` model of a file written here, even after llama-quantize has rewritten it."""
    import torch
    import transformers

    config, weights = as_transformers(path)
    state = {name: torch.tensor(values) for name, values in weights.items()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    settings = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager")
    model.load_state_dict(state)
    return model.eval().requires_grad_(False)


def reference_logits(path, ids):
    """[len(ids), vocabulary] from `reference_model`."""
    import torch

    return reference_model(path)(torch.tensor([list(ids)])).logits[0].numpy()


def write_vocabulary(path, family, extra=(), **metadata):
    """Write the vocabulary of a TINY model alone.

    `extra` maps more tokens to their types, and keywords replace `tokenizer.ggml.` keys.
    """
    vocabulary = generated_vocabulary(TINY[family])
    for token, kind in dict(extra).items():
        for key, entry in {"tokens": token, "token_type": int(kind), "scores": 0.0}.items():
            vocabulary.get(f"tokenizer.ggml.{key}", []).append(entry)
    return write_file(path, vocabulary | {f"tokenizer.ggml.{key}": value for key, value in metadata.items()})


def read_vocabulary(folder, pre):
    """The metadata for the byte-level BPE tokenizer in a `transformers` folder; `pre` names its pre-tokenizer."""
    tokenizer, settings = (
        json.loads(Path(folder, name).read_bytes()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    kinds = np.full(len(ids), gguf.TokenType.NORMAL)
    for token in added:
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": kinds.tolist(),
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": ids[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": settings.get("add_bos_token", False),
        "tokenizer.chat_template": settings.get("chat_template"),
    }


def write_file(path, metadata, tensors=None, split=0):
    """Write any metadata, and tensors given as name -> (stored array, type name). Returns the first part's path."""
    metadata = dict(metadata)
    writer = _Writer(path, metadata.pop("general.architecture", "llama"), split_max_tensors=split)
    for key, value in metadata.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None:
            unsigned = type(value) is int  # llama.cpp insists on each key's type
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    parts = writer.format_shard_names(Path(path))
    for part, names in zip(parts, writer.tensors, strict=True):
        _append(part, [tensors[name][0] for name in names])
    return parts[0]


class _Writer(gguf.GGUFWriter):
    """Packs a vocabulary's arrays at once; the package takes seconds over them."""

    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        if vtype != gguf.GGUFValueType.ARRAY or len(val) < 10_000 or isinstance(val, bytes):
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        if isinstance(val[0], str):
            items = b"".join([len(text).to_bytes(8, "little") + text for text in map(str.encode, val)])
        else:
            items = np.array(val, "<i4" if isinstance(val[0], int) else "<f4").tobytes()
        return struct.pack("<IIQ", vtype, gguf.GGUFValueType.get_type(val[0]), len(val)) + items


def _append(path, tensors):
    """Add tensors to a header, each aligned, on every core."""
    sizes = [path.stat().st_size, *(tensor.nbytes for tensor in tensors)]
    *starts, end = itertools.accumulate(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes)
    os.truncate(path, end)
    file, copies = np.memmap(path, np.uint8, "r+").view(np.ndarray), []
    for tensor, start in zip(tensors, starts, strict=True):
        for piece in tensor.pieces() if isinstance(tensor, Repeating) else [tensor]:
            copies.append((file[start : (start := start + piece.nbytes)], piece.ravel().view(np.uint8)))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda copy: np.copyto(*copy), copies))


def read_tensors(path):
    """Open a file and touch all that it describes, as a target for fuzzing."""
    with np.errstate(all="ignore"):
        return [tensor.values() for tensor in GGUF.open(path).tensors.values()]


def use_tokenizer(path):
    """Build a file's tokenizer and use all of it, as a target for fuzzing."""
    from gpucore.formats.tokenizer import Tokenizer

    tokenizer = Tokenizer.from_gguf(path)
    tokenizer.decode([*tokenizer.encode("a bad café<s>\n", True, True), *range(len(tokenizer))])
    tokenizer.encode_chat([{"role": "user", "content": "<s>hi"}])


def _write(path, config, tensors, metadata, split=0):
    architecture, rope = ARCHITECTURES[config["model_type"]], _rope(config)
    settings = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if architecture != "qwen2":  # whose files leave the head size to be worked out
        settings["attention.key_length"] = settings["attention.value_length"] = config["head_dim"]
    if architecture == "llama":
        settings |= {"rope.dimension_count": config["head_dim"], "vocab_size": config["vocab_size"]}
    if architecture == "gemma3":
        settings["attention.sliding_window"] = config["sliding_window"]
        settings["final_logit_softcapping"] = config.get("final_logit_softcapping")
    if rope["rope_type"] == "llama3":
        tensors = {"rope_freqs.weight": (_llama3_divisors(rope, config["head_dim"]), "F32")} | tensors
    elif rope["rope_type"] != "default":
        settings["rope.scaling.type"], settings["rope.scaling.factor"] = rope["rope_type"], float(rope["factor"])
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    general = {"general.architecture": architecture, "transformers.config": json.dumps(config)}
    settings = {f"{architecture}.{key}": value for key, value in settings.items()}
    return write_file(path, general | settings | metadata, tensors, split)


def _rope(config):
    return config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _llama3_divisors(rope, head):
    """What divides each frequency: 1 if it turns often in the original context, `factor` if it hardly does."""
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    )
    speed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / speed).astype(np.float32)


def _layout(config):
    """Each tensor's GGUF name -> (its `transformers` name, its shape)."""
    architecture = ARCHITECTURES[config["model_type"]]
    width, ff, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "attn_norm": ("input_layernorm", (width,)),
        "attn_q": ("self_attn.q_proj", (queries, width)),
        "attn_k": ("self_attn.k_proj", (keys, width)),
        "attn_v": ("self_attn.v_proj", (keys, width)),
        "attn_output": ("self_attn.o_proj", (width, queries)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
        "ffn_gate": ("mlp.gate_proj", (ff, width)),
        "ffn_up": ("mlp.up_proj", (ff, width)),
        "ffn_down": ("mlp.down_proj", (width, ff)),
    }
    if architecture in ("qwen3", "gemma3"):
        layer |= {f"attn_{x}_norm": (f"self_attn.{x}_norm", (head,)) for x in "qk"}
    if architecture == "gemma3":
        layer["post_attention_norm"] = layer["ffn_norm"]
        layer["ffn_norm"] = "pre_feedforward_layernorm", (width,)
        layer["post_ffw_norm"] = "post_feedforward_layernorm", (width,)
    biased = ["attn_q", "attn_k", "attn_v"] if architecture == "qwen2" else []
    if config.get("attention_bias"):
        biased = ["attn_q", "attn_k", "attn_v", "attn_output"]

    tensors = {
        "token_embd.weight": ("model.embed_tokens.weight", (config["vocab_size"], width)),
        "output_norm.weight": ("model.norm.weight", (width,)),
    }
    if not config["tie_word_embeddings"]:
        tensors["output.weight"] = "lm_head.weight", (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        for name, (source, shape) in layer.items():
            tensors[f"blk.{index}.{name}.weight"] = f"model.layers.{index}.{source}.weight", shape
            if name in biased:
                tensors[f"blk.{index}.{name}.bias"] = f"model.layers.{index}.{source}.bias", shape[:1]
    return tensors


def _convert(name, values, config, *, to_gguf):
    architecture = ARCHITECTURES[config["model_type"]]
    if architecture == "gemma3" and "norm" in name:  # transformers adds this 1 at run time
        return values + np.float32(1 if to_gguf else -1)
    if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
        # Rope pairs neighbours in a llama file, and the two halves of a head in transformers.
        pairs = (2, config["head_dim"] // 2) if to_gguf else (config["head_dim"] // 2, 2)
        return values.reshape(-1, *pairs, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    return values


def generated_vocabulary(config):
    """Every byte, then runs of letters, with ChatML turns: SentencePiece for Mistral and Gemma, else byte-level BPE."""
    kind, normal, control = config["model_type"], int(gguf.TokenType.NORMAL), int(gguf.TokenType.CONTROL)
    sentencepiece = kind in ("mistral", "gemma3_text")
    controls = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    space = "▁" if sentencepiece else "Ġ"
    if sentencepiece:
        singles = [f"<0x{byte:02X}>" for byte in range(256)] + [space, *string.ascii_letters, *string.digits]
    else:
        singles = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    runs = (
        "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(space + string.ascii_lowercase, *[string.ascii_lowercase] * length)
    )
    merged = list(itertools.islice(runs, config["vocab_size"] - len(controls) - len(singles)))
    kinds = [control] * len(controls) + [normal] * (len(singles) + len(merged))
    adds_bos = not kind.startswith("qwen")
    vocabulary = {
        "tokens": controls + singles + merged,
        "token_type": kinds,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": adds_bos,
    }
    if sentencepiece:
        kinds[len(controls) : len(controls) + 256] = [int(gguf.TokenType.BYTE)] * 256
        scores = [-float(rank) for rank in range(len(kinds))]
        vocabulary |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": kind == "mistral"}
    else:
        merges = [f"{run[:-1]} {run[-1]}" for run in merged]
        vocabulary |= {"model": "gpt2", "pre": "llama-bpe" if kind == "llama" else "qwen2", "merges": merges}
    template = CHATML if adds_bos else CHATML.removeprefix("{{ bos_token }}")
    return {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | {"tokenizer.chat_template": template}


if __name__ == "__main__":
    write_random(sys.argv[3], sys.argv[1], sys.argv[2])
