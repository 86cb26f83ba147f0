"""`linear`: the matrix products of a transformer, with everything round them that an implementation may fuse."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes, quants
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.checking import Example
from gpucore.ops.elementwise import add
from gpucore.ops.launching import is_gpu, portable_kernel, sample
from gpucore.ops.norm import Norm, expect_norm, rms_arguments
from gpucore.ops.norm import norm as normalize
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, expect
from gpucore.ops.prepare import FORMATS, PLAIN, Weight, ragged

_ROWS_AT_ONCE = 4096  # bounds the definition's dequantised copy
_FEW_TOKENS = 24  # up to which a GPU goes by rows, not by tiles
_AT_ONCE = 3  # weights in a launch
_MAX_TEAM = 128  # as in linear_rows.cu
_by_rows, _by_tiles = portable_kernel("linear_rows.cu"), portable_kernel("linear_tiles.cu")
_erf = np.vectorize(math.erf, otypes=[np.float32])

ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}


def _definition(
    x: Array,
    weights: tuple[Weight, ...],
    *,
    norm: Norm | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    branch_norm: Norm | None = None,
    residual: Array | None = None,
    post_norm: Norm | None = None,
) -> Array:
    """x [tokens, inputs] times each weight, side by side. With `gated`, the first of two weights gates the second."""
    x = norm.apply(x) if norm else x.astype(np.float32)
    runs = ((w, slice(row, row + _ROWS_AT_ONCE)) for w in weights for row in range(0, w.shape[0], _ROWS_AT_ONCE))
    y = np.hstack([x @ weight.values(rows).T for weight, rows in runs])
    if bias is not None:
        y += bias
    if gated:
        gate, up = np.split(y, 2, axis=1)
        y = ACTIVATIONS[activation](gate) * up
    else:
        y = ACTIVATIONS[activation](y)
    if branch_norm:
        y = branch_norm.apply(y)
    if residual is not None:
        y += residual
    return post_norm.apply(y) if post_norm else y


def _result(
    x: Tensor,
    weights: tuple[Weight, ...],
    *,
    norm: Norm | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    branch_norm: Norm | None,
    residual: Tensor | None,
    post_norm: Norm | None,
) -> Spec:
    tokens, inputs = expect("x", x, (None, None), dtypes.float32, dtypes.float16).shape
    if not isinstance(weights, tuple) or not weights or not all(isinstance(each, Weight) for each in weights):
        raise InvalidArgument("weights must be a tuple of Weights, as from ops.prepare")
    for weight in weights:
        weight.expect("a weight")
    shapes = [weight.shape for weight in weights]
    if any(shape[1] != inputs for shape in shapes):
        raise ShapeMismatch(f"x is {inputs} wide, but the weights have the shapes {shapes}")
    if gated and (len(shapes) != 2 or shapes[0] != shapes[1]):
        raise ShapeMismatch(f"gating takes two weights of one shape, not {shapes}")
    if activation not in ACTIVATIONS:
        raise InvalidArgument(suggest("activation", str(activation), filter(None, ACTIVATIONS)))
    products = sum(shape[0] for shape in shapes)
    width = products // 2 if gated else products
    if bias is not None:
        expect("bias", bias, (products,), dtypes.float32)
    if residual is not None:
        expect("residual", residual, (tokens, width), x.dtype)
    for name, each, size in [
        ("norm", norm, inputs),
        ("branch_norm", branch_norm, width),
        ("post_norm", post_norm, width),
    ]:
        if each is not None:
            expect_norm(name, each, size)
    return Spec((tokens, width), x.dtype)


def _examples(rng: np.random.Generator) -> Iterator[Example]:
    def weights(inputs: int, *kinds: tuple[int, dtypes.DType]) -> tuple[Weight, ...]:
        return tuple(Weight.sample(rng, (outputs, inputs), dtype) for outputs, dtype in kinds)

    for dtype in (*quants.QUANTIZED, dtypes.float32, dtypes.float16, dtypes.bfloat16):
        yield Example(sample(rng, (1, 512)), weights(512, (37, dtype)))
    for tokens in (1, 5, 70):  # a decoder's calls, for a token, a batch and a prompt
        mixed = weights(256, (64, dtypes.q4_k), (32, dtypes.q4_k), (32, dtypes.q6_k))
        yield Example(sample(rng, (tokens, 256)), mixed, norm=Norm.sample(rng, 256), bias=sample(rng, (128,)))
        pair = weights(96, (72, dtypes.q5_0), (72, dtypes.q5_0))
        yield Example(sample(rng, (tokens, 96)), pair, norm=Norm.sample(rng, 96), activation="silu", gated=True)
        residual, single = sample(rng, (tokens, 48)), weights(96, (48, dtypes.q8_0))
        yield Example(sample(rng, (tokens, 96)), single, residual=residual)
        yield Example(sample(rng, (tokens, 96)), single, residual=residual, branch_norm=Norm.sample(rng, 48))
    for tokens, dtype in [(3, dtypes.float32), (70, dtypes.float32), (3, dtypes.float16), (150, dtypes.float16)]:
        x, weight = sample(rng, (tokens, 64), dtype), (Weight.sample(rng, (128, 64), dtypes.float32, dtype),)
        bias, residual = sample(rng, (128,)), sample(rng, (tokens, 128), dtype)  # an encoder's calls
        yield Example(x, weight, bias=bias, activation="gelu")
        yield Example(x, weight, bias=bias, residual=residual, post_norm=Norm.sample(rng, 128, centered=True))
    unlike = weights(256, (40, dtypes.q4_k), (40, dtypes.q6_k))
    for tokens in (1, 30):
        before, bias = Norm.sample(rng, 256), sample(rng, (80,))
        yield Example(sample(rng, (tokens, 256)), unlike, norm=before, bias=bias, activation="gelu_tanh", gated=True)
    four = weights(64, *((rows, dtypes.float16) for rows in (3, 20, 9, 5)))
    yield Example(sample(rng, (2, 64)), four, bias=sample(rng, (37,)), residual=sample(rng, (2, 37)), activation="relu")
    yield Example(sample(rng, (2, 21)), weights(21, (5, dtypes.float32)), activation="tanh")


linear = Op("linear", _definition, _result, examples=_examples, in_place=["residual"])


@linear.portable(when=lambda call: all(weight.layout == PLAIN for weight in call.weights))
def as_stored(
    x: Tensor,
    weights: tuple[Weight, ...],
    *,
    norm: Norm | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    branch_norm: Norm | None,
    residual: Tensor | None,
    post_norm: Norm | None,
    out: Tensor,
) -> None:
    if not out.size:
        return
    if norm and (norm.centered or norm.bias is not None or _tiled(x)):
        x, norm = normalize(x, norm), None
    branch = x.device.empty(out.shape, out.dtype, "branch") if branch_norm and residual is not None else out
    for first in range(0, len(weights), _AT_ONCE):
        column = sum(weight.shape[0] for weight in weights[:first])
        biases, added, target = (_from(column, part) for part in (bias, residual if branch is out else None, branch))
        ending = biases, list(ACTIVATIONS).index(activation), gated, added, target, out.shape[1]
        _multiply(x, weights[first : first + _AT_ONCE], norm, gated, ending)
    if branch_norm:
        normalize(branch, branch_norm, out=branch)
    if branch is not out:
        add(residual, branch, out=out)
    if post_norm:
        normalize(out, post_norm, out=out)


def _tiled(x: Tensor) -> bool:
    return is_gpu(x.device) and len(x) > _FEW_TOKENS


def _from(element: int, tensor: Tensor | None) -> Tensor | None:
    return tensor.reshape(-1)[element:] if element and tensor is not None else tensor


def _multiply(x: Tensor, weights: tuple[Weight, ...], norm: Norm | None, gated: bool, ending: tuple[Any, ...]) -> None:
    (tokens, width), spare = x.shape, _AT_ONCE - len(weights)
    tensors, rows = [weight.parts[0] for weight in weights], [weight.shape[0] for weight in weights]
    formats = [FORMATS[weight.dtype] for weight in (*weights, *weights[:1] * spare)]
    matrices = *tensors, *[None] * spare, *rows, *[0] * spare, formats[0] | formats[1] << 8 | formats[2] << 16
    constants = {"T": x.dtype, "RAGGED": ragged(width, x, rms_arguments(norm)[0], *tensors)}

    def jobs(tokens_each: int, rows_each: int) -> int:
        return -(-tokens // tokens_each) * sum(-(-count // (rows_each >> gated)) for count in rows[gated:])

    if _tiled(x):
        _by_tiles.specialize(**constants)(x, *x.shape, *matrices, *ending, grid=jobs(128, 128), block=256)
        return
    tokens_each = 1 if tokens == 1 else 4
    geometry: dict[str, Any]
    if is_gpu(x.device):
        # More rows to a block spare it reading x, as long as there are blocks enough to fill the device.
        units, most = x.device.info.units, 8 if tokens == 1 else 4
        half = most if jobs(tokens_each, 2 * most) >= 12 * units else 4 if jobs(tokens_each, 8) >= 3 * units else 2
        shares = max(-(-width // (32 if tokens == 1 else 16)), 1)  # of the inputs, each for one thread at a time
        rounds = -(-shares // _MAX_TEAM)
        constants |= {f"FORMAT{index}": number for index, number in enumerate(formats)}
        geometry = {"grid": jobs(tokens_each, 2 * half), "block": 32 * -(-shares // (32 * rounds))}
    else:
        half, geometry = 1, {"threads": jobs(tokens_each, 2), "block": 32}
    kernel = _by_rows.specialize(**constants, TOKENS=tokens_each, TEAM=is_gpu(x.device))
    kernel(x, *x.shape, half, *rms_arguments(norm), *matrices, *ending, **geometry)
