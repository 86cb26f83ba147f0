"""`embedding_sum`: an encoder's first step, from token ids to vectors."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import DtypeMismatch, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import FLOATS, WILD, by_rows, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.norm import Norm, expect_norm
from gpucore.ops.transformer.prepare import PIECES, Weight

_kernel = portable_kernel("transformer/embedding_sum.cu", overlap=True)


def _definition(
    ids: Array, positions: Array, words: Array | Weight, places: Array, norm: Norm, dtype: DType = dtypes.float32
) -> Array:
    """For each token, the norm of words[id] + places[position]. An index outside its table takes the nearest row.

    With the extension "pieces", `words` is a Weight in that layout.
    """
    ids = ids.clip(0, words.shape[0] - 1)
    rows = words.values(ids) if isinstance(words, Weight) else words[ids]
    return norm.apply(rows + places.take(positions, 0, mode="clip"))


def _result(ids: Tensor, positions: Tensor, words: Tensor | Weight, places: Tensor, norm: Norm, dtype: DType) -> Spec:
    expect("positions", positions, expect("ids", ids, (None,), dtypes.int32).shape, dtypes.int32)
    if isinstance(words, Weight) and words.layout == PIECES and words.dtype in FLOATS:
        words.expect("words")
    else:
        expect("words", words, (None, None), *FLOATS)
    width = words.shape[1]
    if not expect("places", places, (None, width), dtypes.float32).size or not words.shape[0]:
        raise ShapeMismatch("words and places must not be empty")
    expect_norm("norm", norm, width)
    result = Spec((ids.size, width), dtype)
    if result.dtype not in FLOATS:
        raise DtypeMismatch(f"dtype is {result.dtype}, but must be {' or '.join(map(str, FLOATS))}")
    return result


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for tokens, width, stored, dtype in [
        (1, 384, dtypes.float32, dtypes.float32),
        (70, 45, dtypes.bfloat16, dtypes.float32),
        (9, 128, dtypes.float16, dtypes.float16),
    ]:
        ids, positions = rng.integers(-2, 52, tokens, np.int32), rng.integers(0, 22, tokens, np.int32)
        tables = sample(rng, (50, width), stored), sample(rng, (20, width))
        yield Example(ids, positions, *tables, Norm.sample(rng, width, centered=True), dtype)
    wild = np.array(WILD, np.int32)
    yield Example(wild, wild[::-1], sample(rng, (3, 45)), sample(rng, (2, 45)), Norm.sample(rng, 45))


_EXTENSIONS = {"pieces": lambda call: isinstance(call.words, Weight)}
embedding_sum = Op("embedding_sum", _definition, _result, examples=_examples, extensions=_EXTENSIONS)


@embedding_sum.portable(supports=_EXTENSIONS)
def by_token(
    ids: Tensor, positions: Tensor, words: Tensor | Weight, places: Tensor, norm: Norm, dtype: DType, out: Tensor
) -> None:
    tokens, width = out.shape
    launch = by_rows(_kernel, out.device, tokens, width, STORED=words.dtype, T=out.dtype, WIDTH=width)
    first = 0
    for piece in words.parts if isinstance(words, Weight) else [words]:
        tables = piece, first, len(piece), words.shape[0], places, len(places)
        launch(ids, positions, *tables, norm.weight, norm.bias, norm.epsilon, norm.centered, out, tokens)
        first += len(piece)
