"""Operations that run on any device, and what it takes to add your own."""

from gpucore.ops.attention import PAGE, Batch, KVCache, Rope, attention
from gpucore.ops.cast import cast
from gpucore.ops.checking import Example, Report, Typed
from gpucore.ops.elementwise import add, multiply
from gpucore.ops.embedding_sum import embedding_sum
from gpucore.ops.encoder_attention import encoder_attention
from gpucore.ops.implementation import Call, Choice
from gpucore.ops.linear import linear
from gpucore.ops.lookup import lookup
from gpucore.ops.matmul import matmul
from gpucore.ops.norm import Norm, norm
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect
from gpucore.ops.pool import pool
from gpucore.ops.prepare import Weight, prepare
from gpucore.ops.sample import Sampler, sample
from gpucore.ops.softmax import softmax
from gpucore.ops.sum import sum
from gpucore.ops.table import OpTable, table

__all__ = [
    "PAGE",
    "Batch",
    "Call",
    "Choice",
    "Example",
    "KVCache",
    "Norm",
    "Op",
    "OpTable",
    "Report",
    "Rope",
    "Sampler",
    "Spec",
    "Typed",
    "Weight",
    "add",
    "attention",
    "cast",
    "embedding_sum",
    "encoder_attention",
    "expect",
    "linear",
    "lookup",
    "matmul",
    "multiply",
    "norm",
    "pool",
    "prepare",
    "sample",
    "softmax",
    "sum",
    "table",
]
