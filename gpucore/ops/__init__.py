"""Operations that run on any device, and what it takes to add your own."""

from gpucore.ops import linear_portable as linear_portable
from gpucore.ops.admit_rows import admit_rows
from gpucore.ops.attention import PAGE, Batch, KVCache, Rope, attention
from gpucore.ops.axes import Axis
from gpucore.ops.cast import cast
from gpucore.ops.checking import Example, Report, Typed
from gpucore.ops.cumsum import cumsum
from gpucore.ops.elementwise import add, multiply
from gpucore.ops.embedding_sum import embedding_sum
from gpucore.ops.encode_queries import encode_queries
from gpucore.ops.encoder_attention import encoder_attention
from gpucore.ops.epilogue import ACTIVATIONS, Epilogue
from gpucore.ops.extremes import argmax, argmin, max, min
from gpucore.ops.implementation import Call, Choice
from gpucore.ops.linear import Projection, fusing, linear
from gpucore.ops.linear_pair import linear_pair
from gpucore.ops.lookup import lookup
from gpucore.ops.matmul import matmul
from gpucore.ops.merge_topk import merge_topk
from gpucore.ops.norm import Norm, norm
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect
from gpucore.ops.pool import pool
from gpucore.ops.prepare import PLAIN, Weight, prepare
from gpucore.ops.rescore import rescore
from gpucore.ops.sample import Sampler, sample
from gpucore.ops.scan_sketch import scan_sketch
from gpucore.ops.similarity import cosine_similarity, similarity
from gpucore.ops.sketch_rows import Sketch, sketch_rows
from gpucore.ops.softmax import softmax
from gpucore.ops.sort import argsort, sort
from gpucore.ops.sum import sum
from gpucore.ops.table import OpTable, table
from gpucore.ops.topk import topk

__all__ = [
    "ACTIVATIONS",
    "PAGE",
    "PLAIN",
    "Axis",
    "Batch",
    "Call",
    "Choice",
    "Epilogue",
    "Example",
    "KVCache",
    "Norm",
    "Op",
    "OpTable",
    "Projection",
    "Report",
    "Rope",
    "Sampler",
    "Sketch",
    "Spec",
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
    "embedding_sum",
    "encode_queries",
    "encoder_attention",
    "expect",
    "fusing",
    "linear",
    "linear_pair",
    "lookup",
    "matmul",
    "max",
    "merge_topk",
    "min",
    "multiply",
    "norm",
    "pool",
    "prepare",
    "rescore",
    "sample",
    "scan_sketch",
    "similarity",
    "sketch_rows",
    "softmax",
    "sort",
    "sum",
    "table",
    "topk",
]
