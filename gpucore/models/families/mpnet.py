"""MPNet: RoBERTa with a bias on each attention score, by the distance from the query to the key."""

import math

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.models.config import Config
from gpucore.models.families import bert
from gpucore.models.family import Family
from gpucore.models.model import Model
from gpucore.models.names import ENCODER_TENSORS
from gpucore.models.parameters import Computed, Stored

_BUCKETS, _REACH = 32, 128


def build(config: Config) -> Model:
    by_bucket = Stored("attn_rel_b.weight", (_BUCKETS, config.count("attention.head_count")))
    by_distance = Computed((by_bucket,), lambda bias: bias[_buckets()].T)
    return bert.build(
        config, token_types="none", from_padding=True, relative_bias=by_distance, classifier=bert.ROBERTA_CLASSIFIER
    )


def _buckets() -> Array:
    """The bucket for each distance from -_REACH to _REACH: exact when near, then logarithmic."""
    offsets, side = np.arange(-_REACH, _REACH + 1), _BUCKETS // 2
    distances, near = abs(offsets), side // 2
    far = near + np.log2(np.maximum(distances, near) / near) / math.log2(_REACH / near) * (side - near)
    buckets = np.where(distances < near, distances, np.minimum(far.astype(int), side - 1))
    return np.where(offsets > 0, side + buckets, buckets)


_TENSORS = {
    "attn_rel_b": "encoder.relative_attention_bias",
    "attn_q": "attention.attn.q",
    "attn_k": "attention.attn.k",
    "attn_v": "attention.attn.v",
    "attn_output": "attention.attn.o",
    "attn_output_norm": "attention.LayerNorm",
}
MPNET = Family(
    build=build,
    causal=False,
    model_type="mpnet",
    fixed={"pad_token_id": 1},
    tensors=ENCODER_TENSORS | _TENSORS,
    prefix=r"mpnet\.",
    tokenizer="MPNetTokenizer",
)
