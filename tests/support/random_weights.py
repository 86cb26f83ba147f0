"""Random weights for GGUF files, in the types that llama-quantize would give each tensor."""

import math

import gguf
import numpy as np

from gpucore.core.dtypes import dtype_of
from gpucore.core.quants import QUANTIZED, random_blocks

_ALIASES = {"FLOAT32": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16"}
_NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


# The types of most matrices, of the embedding, the output, attention's output, and the first down projections.
_SMALL_RECIPES = {
    "IQ1_S": ("IQ1_S", "Q2_K", "Q5_K", "IQ2_XXS", "Q2_K"),
    "IQ1_M": ("IQ1_M", "Q2_K", "Q5_K", "IQ2_XXS", "Q2_K"),
    "IQ2_XXS": ("IQ2_XXS", "Q2_K", "Q5_K", "IQ2_XXS", "Q2_K"),
    "IQ2_XS": ("IQ2_XS", "Q2_K", "Q5_K", "IQ2_XS", "Q2_K"),
    "IQ2_M": ("IQ2_S", "IQ3_S", "Q5_K", "IQ3_S", "IQ3_S"),
    "IQ3_XXS": ("IQ3_XXS", "IQ3_S", "Q5_K", "IQ3_S", "IQ3_XXS"),
    "IQ3_M": ("IQ3_S", "IQ3_S", "Q6_K", "Q4_K", "Q4_K"),
}


def type_of(name, shape, config, types):
    kind = str(types(name) if callable(types) else types).upper()
    if types in ("Q4_K_M", "Q5_K_M", "IQ4_XS"):
        kind = _recipe(name, config, kind)
    elif types in _SMALL_RECIPES:
        kind = _small_recipe(name, config, *_SMALL_RECIPES[types])
    kind = _ALIASES.get(kind, kind)
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return _NARROW.get(kind, "IQ4_NL") if shape[-1] % block else kind


def _recipe(name, config, recipe):
    """The mix that llama-quantize makes: more bits for the output, and for some values and down projections."""
    base, layers = recipe.removesuffix("_M"), config["num_hidden_layers"]
    if name == ("token_embd.weight" if config["tie_word_embeddings"] else "output.weight"):
        return "Q6_K"
    if not any(part in name for part in ("attn_v", "attn_qkv", "ffn_down")):
        return base
    layer = int(name.split(".")[1])
    if recipe == "IQ4_XS":
        grouped = config["num_attention_heads"] >= 4 * config["num_key_value_heads"]
        return "Q5_K" if (grouped if "attn_v" in name else layer < layers // 8) else base
    in_the_middle = layers // 8 <= layer < 7 * layers // 8
    return base if in_the_middle and (layer - layers // 8) % 3 != 2 else "Q6_K"


def _small_recipe(name, config, base, embedding, output, attention_output, first_down):
    """As llama-quantize mixes the smallest types in a model with grouped queries."""
    if name == ("token_embd.weight" if config["tie_word_embeddings"] else "output.weight"):
        return output
    if "ffn_down" in name and int(name.split(".")[1]) < config["num_hidden_layers"] // 8:
        return first_down
    others = {"token_embd": embedding, "attn_v": "Q4_K", "attn_qkv": "Q4_K", "attn_output": attention_output}
    if base == "IQ3_XXS":
        others |= {"attn_q.": "IQ2_S", "attn_k.": "IQ2_S"}
    return next((kind for part, kind in others.items() if part in name), base)


class Repeating:
    """A matrix of `count` blocks, which go round and round `pool` from `start`."""

    def __init__(self, pool, start, count, rows):
        self.pool, self.start, self.count = pool, start, count
        self.shape, self.dtype = (rows, count * pool.shape[1] // rows), pool.dtype
        self.nbytes = count * pool[0].nbytes

    def pieces(self):
        start, left = self.start, self.count
        while left:
            yield (piece := self.pool[start : start + min(left, 1 + (8 << 20) // self.pool[0].nbytes)])
            start, left = (start + len(piece)) % len(self.pool), left - len(piece)


class RandomWeights:
    """Large matrices are windows on one repeating pool, so that gigabytes cost no more than writing them."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.pools = {}

    def vector(self, shape, mean):
        return self.rng.normal(mean, 0.2, shape).astype(np.float32)

    def matrix(self, shape, kind):
        block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        count, std = math.prod(shape) // block, shape[1] ** -0.5
        period = 300_007 if block > 1 else 4_000_037  # primes above any vocabulary, so no two rows are equal
        if math.prod(shape) <= 1 << 20:
            return self.blocks(count, kind, std).reshape(shape[0], -1)
        if (kind, std) not in self.pools:
            distinct = self.blocks((1 << 20) // block, kind, std)
            self.pools[kind, std] = distinct.take(self.rng.integers(len(distinct), size=period), axis=0)
        return Repeating(self.pools[kind, std], int(self.rng.integers(period)), count, shape[0])

    def blocks(self, count, kind, std):
        ggml_type = gguf.GGMLQuantizationType[kind]
        block, size = gguf.GGML_QUANT_SIZES[ggml_type]
        if block == 1:
            return gguf.quants.quantize(std * self.rng.standard_normal(count, np.float32), ggml_type).reshape(count, -1)
        if kind.lower() in map(str, QUANTIZED):
            return random_blocks(dtype_of(kind), (count, block), self.rng, std)
        # A rare type: of random blocks, keep those whose weights happen to have about the right size.
        candidates = self.rng.integers(0, 256, (8192, size), np.uint8)
        with np.errstate(all="ignore"):
            spread = gguf.quants.dequantize(candidates, ggml_type).std(axis=1)
        return self.rng.choice(candidates[(spread > std / 2) & (spread < std * 2)], count)
