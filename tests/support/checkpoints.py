"""Small checkpoints that `transformers` writes, in which every tensor matters, with its float32 logits."""

import json
import re
from collections.abc import Callable, Mapping
from unittest import mock

import attrs
import numpy as np
import pytest

from gpucore.formats.files import Folder
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.parameters import Computed, Matrix
from gpucore.ops.dispatch.operands import leaves
from support.gguf_models import TINY, generated_vocabulary, write_file, write_vocabulary
from support.hf_decoders import write_tokenizer

SIZES = {
    "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 512, "max_position_embeddings": 512,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_NEAR_TIE = 0.01  # of the spread of a router's scores: some ten times the error of 16-bit products


@attrs.frozen(eq=False)
class Twin:
    """How to write the model as GGUF without llama.cpp's converter. Tensors get the names that the family declares."""

    architecture: str
    keys: Mapping = attrs.Factory(dict)  # beside the usual sizes, less the architecture's name; None removes one
    interleaved: bool = False  # whether the rows of attn_q and attn_k are reordered, as a Llama's are
    change: Callable = lambda tensors: None  # edits the arrays by name, as the converter would


@attrs.frozen(eq=False)
class Case:
    """`settings` are keywords for the config class of `model_type`, beside SIZES; None removes one of those."""

    model_type: str
    settings: Mapping = attrs.Factory(dict)
    wrapper: tuple[str, Mapping] | None = None  # the type and the settings of a multimodal model round it
    normal: Mapping[str, tuple[float, float]] = attrs.Factory(dict)  # mean and deviation, by a pattern in the name
    vocabulary: str = "llama"  # that of a model in TINY
    load: Mapping = attrs.Factory(dict)  # keywords for LLM.load
    edit: Callable = lambda folder: None  # changes the saved folder, say into an older layout
    twin: Twin | None = None
    converter: tuple[str, ...] = ()  # its options
    quantisation: str = "Q4_K_M"
    unlike_llama_cpp: str = ""  # why llama.cpp cannot agree, if it cannot


@attrs.frozen
class Reference:
    logits: np.ndarray
    clear: np.ndarray  # for each token, whether no router had a near tie


def write_checkpoint(case, folder):
    """Save a model for the case, with a tokenizer, and give it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = {key: value for key, value in (SIZES | case.settings).items() if value is not None or key not in SIZES}
    config, kind = transformers.AutoConfig.for_model(case.model_type, **settings), transformers.AutoModelForCausalLM
    if case.wrapper:
        config = transformers.AutoConfig.for_model(case.wrapper[0], text_config=config.to_dict(), **case.wrapper[1])
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values = _random(name, tensor.numpy(), case.normal)
            tensor.copy_(torch.from_numpy(values.astype(np.float16)))  # which a backend may narrow without loss
    model.save_pretrained(folder)
    write_tokenizer(folder, write_vocabulary(folder.with_name("vocabulary.gguf"), case.vocabulary))
    case.edit(folder)
    return model


def edit_json(path, **changes):
    """None removes a key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if changes.get(key, 0) is not None}))


def reference_of(model, ids):
    import torch

    clear, topk = np.ones(len(ids), bool), torch.topk

    def watched(scores, k, *arguments, **keywords):
        rows = np.sort(scores.reshape(len(ids), -1).numpy())[:, ::-1]
        if k < rows.shape[1]:
            rows = np.log(rows) if rows.min() > 0 else rows  # probabilities, or logits
            clear[rows[:, k - 1] - rows[:, k] < _NEAR_TIE * rows.std(axis=1)] = False
        return topk(scores, k, *arguments, **keywords)

    with mock.patch.object(torch, "topk", watched), mock.patch.object(torch.Tensor, "topk", watched):
        return Reference(model(torch.tensor([ids]), use_cache=False).logits[0].numpy(), clear)


def write_twin(case, folder, path):
    checkpoint, twin = Checkpoint.of(Folder(folder), causal=True), case.twin
    about, files, tensors = checkpoint.model.architecture, checkpoint.open_tensors(), {}
    for leaf in leaves(checkpoint.model):
        for part in leaf.parts if isinstance(leaf, Matrix | Computed) else ():
            if found := files.find(part._replace(rows=None)):
                values = np.empty(found.shape, np.float32)
                found.read(values.reshape(-1).view(np.uint8), 0)
                tensors[part.name] = values.reshape(part.shape)
    for name, values in tensors.items():
        if twin.interleaved and re.search(r"\.attn_[qk]\.", name):
            halves = values.reshape(-1, 2, about.head_size // 2, *values.shape[1:])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
    twin.change(tensors)
    keys = {
        "context_length": SIZES["max_position_embeddings"],
        "embedding_length": about.width,
        "feed_forward_length": about.feed_forward or None,
        "block_count": about.layers,
        "attention.head_count": about.heads,
        "attention.head_count_kv": about.kv_heads,
        "attention.key_length": about.head_size,
        "attention.value_length": about.head_size,
        "attention.layer_norm_rms_epsilon": about.epsilon,
    }
    metadata = {f"{twin.architecture}.{key}": value for key, value in (keys | twin.keys).items()}
    metadata |= {"general.architecture": twin.architecture} | generated_vocabulary(TINY[case.vocabulary])
    stored = {name: (np.ascontiguousarray(values, np.float32), "F32") for name, values in tensors.items()}
    return write_file(path, metadata, stored)


def _random(name, initial, chosen):
    """Activations and logits have a deviation near 1, and nothing stays at the 0 or 1 that it starts from."""
    rng = np.random.default_rng(list(name.encode()))
    for pattern, (mean, deviation) in (chosen | {"A_log": chosen.get("A_log", (-3, 1.5))}).items():  # slow decays too
        if re.search(pattern, name):
            return rng.normal(mean, deviation, initial.shape)
    if initial.ndim > 1 and not name.endswith("bias"):
        return rng.normal(0, initial.shape[-1] ** -0.5, initial.shape)
    if re.search(r"model\.(embedding_)?norm\.weight", name):  # or with tied embeddings it would repeat its last token
        return rng.normal(0, 1, initial.shape)
    return rng.normal(initial, 0.2)
