"""`log_probabilities`: how likely some given tokens are, and which are likeliest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.compiler.kernel import Kernel
from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, is_gpu, portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect

_kernel = portable_kernel("transformer/log_probabilities.cu")


def _definition(logits: Array, tokens: Array, alternatives: int = 0) -> tuple[Array, Array]:
    """Ids, int32, and log-probabilities, float32, each [rows, 1 + alternatives], from float32 logits.

    Column 0 is the row's token, and the rest are the likeliest ones, best and then lowest id first. A row gets ids of
    -1 and log-probabilities of 0 if a logit is not finite, or its token is no id.
    """
    ids = np.full((len(logits), 1 + alternatives), -1, np.int32)
    logprobs = np.zeros(ids.shape, np.float32)
    for index, (row, token) in enumerate(zip(logits, tokens, strict=True)):
        if 0 <= token < len(row) and np.isfinite(row).all():
            ids[index] = token, *_likeliest(row, alternatives)
            logprobs[index] = row[ids[index]] - row.max() - np.log(np.exp(row - row.max()).sum())
    return ids, logprobs


def _likeliest(row: Array, count: int) -> Array:
    """Only the contenders are sorted."""
    contenders = np.flatnonzero(row >= np.partition(row, -count)[-count]) if count else np.arange(0)
    return contenders[np.argsort(-row[contenders], kind="stable")[:count]]


def ranking_specs(logits: Tensor, alternatives: int) -> tuple[Spec, Spec]:
    rows, vocabulary = expect("logits", logits, (None, None), dtypes.float32).shape
    if not vocabulary or not 0 <= alternatives <= vocabulary:
        raise InvalidArgument(f"cannot give a token and {alternatives} alternatives from {vocabulary} logits")
    shape = rows, 1 + alternatives
    return Spec(shape, dtypes.int32), Spec(shape, dtypes.float32)


def _result(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Spec, Spec]:
    specs = ranking_specs(logits, alternatives)
    expect("tokens", tokens, (len(logits),), dtypes.int32)
    return specs


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(2 * rng.standard_normal((1, 50_021), np.float32), np.array([50_020], np.int32))
    logits = 2 * rng.standard_normal((8, 45), np.float32)
    logits[0, [7, 30]], logits[1, -1], logits[2, 3] = 12, np.nan, -np.inf
    yield Example(logits, np.array([30, 0, 1, 44, 45, -1, *WILD[1:3]], np.int32), 5)


log_probabilities = Op("log_probabilities", _definition, _result, examples=_examples)


def by_rows_of(logits: Tensor, kernel: Kernel, *arguments: Any) -> None:
    """Launch a kernel over logits.cuh, with a block for each row."""
    (rows, vocabulary), device = logits.shape, logits.device
    kernel = kernel.specialize(ALONE=not is_gpu(device))
    block = min(kernel.max_threads(device), 1024, 32 * -(-vocabulary // 256)) if is_gpu(device) else 1
    kernel(logits, vocabulary, *arguments, grid=rows, block=block)


@log_probabilities.portable()
def by_blocks(logits: Tensor, tokens: Tensor, alternatives: int, out: tuple[Tensor, Tensor]) -> None:
    by_rows_of(logits, _kernel, tokens, alternatives, *out)
