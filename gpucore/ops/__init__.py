"""Operations that run on any device, and what it takes to add your own.

Call an op with tensors. Each also takes `out=`, a tensor to write its result to. Beside the ops and their records:

- `table` holds every op by name.
- `Call` is what a gate sees: an op's arguments as attributes, with `out` and `device`.
- `PAGE` is the number of tokens in a page of the KV cache.
- `PLAIN` is the layout of a `Weight` whose only part is the tensor that it was made from.
- `ACTIVATIONS` holds the names that kernels give the activation functions, in the order of their numbers.
- `SWIGLU_SLOPE` and `SWIGLU_LIMIT` are the constants of gpt-oss's clamped SwiGLU.
- `Scoring` names the ways in which a `Router` turns its logits into scores.
"""

from gpucore.ops.dispatch.checking import Example, Report, Typed
from gpucore.ops.dispatch.implementation import Call, Choice
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.dispatch.table import OpTable, table
from gpucore.ops.everyday.axes import Axis
from gpucore.ops.everyday.cast import cast
from gpucore.ops.everyday.cumsum import cumsum
from gpucore.ops.everyday.elementwise import add, multiply
from gpucore.ops.everyday.extremes import argmax, argmin, max, min
from gpucore.ops.everyday.matmul import matmul
from gpucore.ops.everyday.softmax import softmax
from gpucore.ops.everyday.sort import argsort, sort
from gpucore.ops.everyday.sum import sum
from gpucore.ops.search.admit_rows import admit_rows
from gpucore.ops.search.encode_queries import encode_queries
from gpucore.ops.search.match_rows import match_rows
from gpucore.ops.search.merge_topk import merge_topk
from gpucore.ops.search.rescore import rescore
from gpucore.ops.search.scan_sketch import scan_sketch
from gpucore.ops.search.similarity import cosine_similarity, similarity
from gpucore.ops.search.sketch_rows import Sketch, sketch_rows
from gpucore.ops.search.topk import topk
from gpucore.ops.transformer import attention_portable as attention_portable
from gpucore.ops.transformer import experts_portable as experts_portable
from gpucore.ops.transformer import linear_portable as linear_portable
from gpucore.ops.transformer.attention import AttentionExtras, Batch, Temperature, attention
from gpucore.ops.transformer.convolution import Sequences
from gpucore.ops.transformer.delta_net import DeltaHeads, DeltaNet, delta_net
from gpucore.ops.transformer.embedding_sum import embedding_sum
from gpucore.ops.transformer.encoder_attention import encoder_attention
from gpucore.ops.transformer.epilogue import ACTIVATIONS, SWIGLU_LIMIT, SWIGLU_SLOPE, Epilogue
from gpucore.ops.transformer.kv_cache import PAGE, KVCache
from gpucore.ops.transformer.linear import Projection, fusing, linear
from gpucore.ops.transformer.linear_pair import linear_pair
from gpucore.ops.transformer.log_probabilities import log_probabilities
from gpucore.ops.transformer.lookup import lookup
from gpucore.ops.transformer.mix_experts import Experts, mix_experts
from gpucore.ops.transformer.moe import SharedExpert, moe
from gpucore.ops.transformer.move_bits import BitMap, move_bits, unpacking
from gpucore.ops.transformer.multiply_part import multiply_part
from gpucore.ops.transformer.norm import Norm, norm, rms_arguments
from gpucore.ops.transformer.pool import pool
from gpucore.ops.transformer.prefetch_experts import prefetch_experts
from gpucore.ops.transformer.prepare import PLAIN, Weight, prepare
from gpucore.ops.transformer.rope import Rope
from gpucore.ops.transformer.route import Router, Scoring, route
from gpucore.ops.transformer.sample import Sampler, sample
from gpucore.ops.transformer.sample_steered import sample_steered
from gpucore.ops.transformer.short_conv import short_conv
from gpucore.ops.transformer.slots import Slots
from gpucore.ops.transformer.steer import Steering, steer
from gpucore.ops.transformer.with_previous import with_previous

__all__ = [
    "ACTIVATIONS",
    "PAGE",
    "PLAIN",
    "SWIGLU_LIMIT",
    "SWIGLU_SLOPE",
    "AttentionExtras",
    "Axis",
    "Batch",
    "BitMap",
    "Call",
    "Choice",
    "DeltaHeads",
    "DeltaNet",
    "Epilogue",
    "Example",
    "Experts",
    "KVCache",
    "Norm",
    "Op",
    "OpTable",
    "Projection",
    "Report",
    "Rope",
    "Router",
    "Sampler",
    "Scoring",
    "Sequences",
    "SharedExpert",
    "Sketch",
    "Slots",
    "Spec",
    "Steering",
    "Temperature",
    "Typed",
    "Weight",
    "add",
    "admit_rows",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "cast",
    "cosine_similarity",
    "cumsum",
    "delta_net",
    "embedding_sum",
    "encode_queries",
    "encoder_attention",
    "expect",
    "fusing",
    "linear",
    "linear_pair",
    "log_probabilities",
    "lookup",
    "match_rows",
    "matmul",
    "max",
    "merge_topk",
    "min",
    "mix_experts",
    "moe",
    "move_bits",
    "multiply",
    "multiply_part",
    "norm",
    "pool",
    "prefetch_experts",
    "prepare",
    "rescore",
    "rms_arguments",
    "route",
    "sample",
    "sample_steered",
    "scan_sketch",
    "short_conv",
    "similarity",
    "sketch_rows",
    "softmax",
    "sort",
    "steer",
    "sum",
    "table",
    "topk",
    "unpacking",
    "with_previous",
]
