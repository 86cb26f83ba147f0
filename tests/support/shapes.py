"""GGUF files of any family with random weights, for timing and for testing the engine.

Their tensors are those that the family declares, so they prove nothing about the family itself.
As a script: PYTHONPATH=tests python tests/support/shapes.py qwen3.5-9b Q4_K_M OUT.gguf
"""

import math
import re
import sys

import numpy as np

from gpucore.formats.gguf import GGUF
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.mtp import ModelWithMTP
from gpucore.models.parameters import Computed, Matrix
from gpucore.ops.dispatch.operands import leaves
from support.gguf_models import generated_vocabulary, write_file
from support.random_weights import RandomWeights, type_of


def _dense(architecture, width, ff, layers, heads, kv_heads, head, vocabulary):
    return {
        "architecture": architecture, "vocab_size": vocabulary, "context_length": 65536, "embedding_length": width,
        "feed_forward_length": ff, "block_count": layers, "attention.head_count": heads,
        "attention.head_count_kv": kv_heads, "attention.key_length": head, "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6,
    }  # fmt: skip


def _experts(count, top_k, inner, shared=None):
    keys = {"count": count, "used_count": top_k, "feed_forward_length": inner, "shared_feed_forward_length": shared}
    return {f"expert_{key}": value for key, value in keys.items()}


def _delta_net(heads, key_heads=16, size=128, turned=64):
    return {
        "ssm.conv_kernel": 4, "ssm.inner_size": heads * size, "ssm.state_size": size, "ssm.time_step_rank": heads,
        "ssm.group_count": key_heads, "rope.dimension_count": turned, "rope.dimension_sections": [11, 11, 10, 0],
    }  # fmt: skip


def _gemma4(width, ff, layers, heads, kv_heads, global_kv_heads, window=1024):
    local = [(layer + 1) % 6 != 0 for layer in range(layers)]
    kv_heads = [kv_heads if each else global_kv_heads for each in local]
    return _dense("gemma4", width, ff, layers, heads, kv_heads, 512, 262144) | {
        "attention.sliding_window": window, "attention.sliding_window_pattern": local, "rope.freq_base_swa": 1e4,
        "attention.key_length_swa": 256, "attention.value_length_swa": 256, "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256, "embedding_length_per_layer_input": 0, "final_logit_softcapping": 30.0,
    }  # fmt: skip


def _gpt_oss(layers, experts):
    keys = _dense("gpt-oss", 2880, 2880, layers, 64, 8, 64, 201088)
    return keys | _experts(experts, 4, 2880) | {"attention.sliding_window": 128}


def _lfm2(width, ff, layers, heads, kv_heads, vocabulary, attending):
    kv_heads = [kv_heads * (layer in attending) for layer in range(layers)]
    return _dense("lfm2", width, ff, layers, heads, kv_heads, 64, vocabulary) | {"shortconv.l_cache": 3}


_PER_LAYER = {"embedding_length_per_layer_input": 256, "attention.shared_kv_layers": 18}
SHAPES = {
    "tiny-lfm2": _lfm2(64, 64, 3, 2, 1, 512, {1}) | {"context_length": 1024},
    "tiny-qwen3.5": _dense("qwen35", 64, 64, 2, 2, 1, 64, 512)
    | _delta_net(2, 1, 64, 16)
    | {"context_length": 1024, "full_attention_interval": 2},
    "qwen3-30b-a3b": _dense("qwen3moe", 2048, 6144, 48, 32, 4, 128, 151936) | _experts(128, 8, 768),
    "qwen3.5-9b": _dense("qwen35", 4096, 12288, 32, 16, 4, 256, 248320) | _delta_net(32),
    "qwen3.5-27b": _dense("qwen35", 5120, 17408, 64, 24, 4, 256, 248320) | _delta_net(48),
    "qwen3.5-35b-a3b": _dense("qwen35moe", 2048, 512, 40, 16, 2, 256, 248320)
    | _delta_net(32)
    | _experts(256, 8, 512, 512),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "gemma4-26b-a4b": _gemma4(2816, 2112, 30, 16, 8, 2) | _experts(128, 8, 704),
    "gemma4-31b": _gemma4(5376, 21504, 60, 32, 16, 4),
    "gemma4-e4b": _gemma4(2560, 10240, 42, 8, 2, 2, window=512) | _PER_LAYER,
    "lfm2-1.2b": _lfm2(2048, 8192, 16, 32, 8, 65536, {2, 5, 8, 10, 12, 14}),
}
SHAPES["tiny-gemma4"] = SHAPES["gemma4-e4b"] | {
    "vocab_size": 512, "embedding_length": 64, "feed_forward_length": 64, "block_count": 6, "context_length": 1024,
    "attention.head_count": 2, "attention.head_count_kv": 1, "attention.shared_kv_layers": 2,
    "attention.sliding_window": 20, "attention.sliding_window_pattern": [True, False] * 3,
    "embedding_length_per_layer_input": 32, "attention.key_length": 64, "attention.value_length": 64,
    "attention.key_length_swa": 64, "attention.value_length_swa": 64, "rope.dimension_count": 64,
    "rope.dimension_count_swa": 64,
}  # fmt: skip
SHAPES["tiny-gpt-oss"] = (
    _dense("gpt-oss", 64, 64, 2, 2, 1, 64, 512) | _experts(2, 2, 64) | {"attention.sliding_window": 20}
)
for name in "qwen3.5-27b", "qwen3.5-35b-a3b", "tiny-qwen3.5":
    SHAPES[f"{name}-mtp"] = SHAPES[name] | {"block_count": SHAPES[name]["block_count"] + 1, "nextn_predict_layers": 1}
_TIED = "gemma4", "lfm2"
# The optional tensors that real files have.
_USUAL = {"gemma4": "rope_freqs|scale", "lfm2": "^$", "gpt-oss": r"^output|\.bias"}


def write_shape(path, shape, types="F32", **changes):
    """`types` is as for `write_random`, or "MXFP4" for such experts among Q8_0. `changes` replace settings."""
    settings = SHAPES[shape] | changes
    architecture = settings.pop("architecture")
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": architecture}
    metadata |= generated_vocabulary({"model_type": "llama", "vocab_size": settings["vocab_size"]})
    # Two things depend on which tensors a file has: whether Gemma 4 takes its keys for values, and an MTP layer.
    telling = [f"blk.{layer}.attn_v" for layer in range(99) if "e4b" in shape]
    telling += [f"blk.{settings['block_count'] - 1}.nextn.enorm"] * settings.get("nextn_predict_layers", 0)
    stubs = {f"{name}.weight": (np.zeros(settings["embedding_length"], np.float32), "F32") for name in telling}
    checkpoint = Checkpoint.of(GGUF.open(write_file(path, metadata, stubs)), causal=True)
    model = ModelWithMTP.extend(checkpoint.model, checkpoint.open_tensors()) or checkpoint.model

    config = {"num_hidden_layers": settings["block_count"], "tie_word_embeddings": architecture in _TIED}
    weights, tensors = RandomWeights(0), {}
    for leaf in leaves(model):
        for part in leaf.parts if isinstance(leaf, Matrix | Computed) else ():
            if part.name in tensors or (
                part.optional and not re.search(_USUAL.get(architecture, "^output"), part.name)
            ):
                continue
            if isinstance(leaf, Computed):
                tensors[part.name] = _small(weights, part), "F32"
                continue
            mixed = types if types != "MXFP4" or "_exps" in part.name else "Q8_0"
            kind = type_of(part.name, part.shape, config, mixed)
            data = weights.matrix((math.prod(part.shape[:-1]), part.shape[-1]), kind)
            stacked = *part.shape[:-1], data.shape[-1]
            if isinstance(data, np.ndarray):
                data = data.reshape(stacked)
            else:
                data.shape = stacked
            tensors[part.name] = data, kind
    return write_file(path, metadata, tensors)


def _small(weights, part):
    if part.name.endswith(".bias"):  # or their sum would soon drown the tokens
        return np.zeros(part.shape, np.float32)
    if part.name.endswith("ssm_a"):
        return -np.exp(weights.vector(part.shape, -2))
    if part.name in ("output_norm.weight", "token_embd_norm.weight"):  # or tied embeddings would repeat the last token
        return weights.rng.normal(0, 1, part.shape).astype(np.float32)
    if "norm" in part.name or "scale" in part.name or "rope" in part.name:
        return weights.vector(part.shape, 0.25 if re.search("attn_[qk]_norm", part.name) else 1)
    return weights.rng.normal(0, part.shape[-1] ** -0.5, part.shape).astype(np.float32)


if __name__ == "__main__":
    write_shape(sys.argv[3], *sys.argv[1:3])
