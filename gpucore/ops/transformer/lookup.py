"""`lookup`: rows of a weight, such as the embeddings of tokens."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes, quants
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import FLOATS, FORMATS, WILD, in_groups, portable_kernel, ragged
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.pieces import are_stored, pieces_of
from gpucore.ops.transformer.prepare import Weight

_kernel = portable_kernel("transformer/lookup.cu")


def _definition(ids: Array, weight: Weight, scale: float = 1.0) -> Array:
    """The rows `ids`, int32 [tokens], of a weight, as float32 and times `scale`. An id of no row gives NaN."""
    known = (ids >= 0) & (ids < weight.shape[0])
    rows = np.full((len(ids), weight.shape[1]), np.nan, np.float32)
    if known.any():
        rows[known] = weight.values(ids[known]) * np.float32(scale)
    return rows


def _result(ids: Tensor, weight: Weight, scale: float) -> Spec:
    if not isinstance(weight, Weight):
        raise InvalidArgument("weight must be a Weight, as from ops.prepare")
    weight.expect("weight")
    return Spec((len(expect("ids", ids, (None,), dtypes.int32)), weight.shape[1]), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for dtype in (*quants.QUANTIZED, *FLOATS):
        yield Example(np.array([36, 0, 17, 17, 5], np.int32), Weight.sample(rng, (37, 512), dtype))
    yield Example(np.array([3], np.int32), Weight.sample(rng, (70, 96), dtypes.q5_0), scale=9.8)
    yield Example(np.array([4, 1], np.int32), Weight.sample(rng, (5, 21), dtypes.float32))
    strays = np.array([2, 3, -1, *WILD, 0], np.int32)
    for shape, dtype in [((3, 21), dtypes.float32), ((3, 256), dtypes.q4_k), ((0, 32), dtypes.float16)]:
        yield Example(strays, Weight.sample(rng, shape, dtype))


lookup = Op("lookup", _definition, _result, examples=_examples)


@lookup.portable(when=lambda call: are_stored(call.weight))
def by_runs(ids: Tensor, weight: Weight, scale: float, out: Tensor) -> None:
    tokens, width = out.shape
    kernel = _kernel.specialize(**quants.codebook_constants(weight.dtype))
    launch = in_groups(kernel, out.device, tokens * -(-width // 16))
    for first, (piece,) in pieces_of(weight):
        (table,) = piece.parts
        stored = table, first, len(table), FORMATS[weight.dtype], ragged(width, table)
        launch(ids, *stored, tokens, width, scale, out)
