"""Operations that run on any device, and what it takes to add your own."""

from gpucore.ops.cast import cast
from gpucore.ops.checking import Example, Report, Typed
from gpucore.ops.elementwise import add, multiply
from gpucore.ops.implementation import Call, Choice
from gpucore.ops.linear import linear
from gpucore.ops.matmul import matmul
from gpucore.ops.norm import Norm, norm
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect
from gpucore.ops.prepare import Weight, prepare
from gpucore.ops.softmax import softmax
from gpucore.ops.sum import sum
from gpucore.ops.table import OpTable, table

__all__ = [
    "Call",
    "Choice",
    "Example",
    "Norm",
    "Op",
    "OpTable",
    "Report",
    "Spec",
    "Typed",
    "Weight",
    "add",
    "cast",
    "expect",
    "linear",
    "matmul",
    "multiply",
    "norm",
    "prepare",
    "softmax",
    "sum",
    "table",
]
