"""`linear`: the matrix products of a transformer, with everything round them that an implementation may fuse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from gpucore.core import dtypes, quants
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Run
from gpucore.ops.dispatch.launching import sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.everyday.elementwise import add
from gpucore.ops.transformer.epilogue import ACTIVATION_FUNCTIONS, ACTIVATION_NUMBERS, Epilogue
from gpucore.ops.transformer.norm import Norm, expect_norm
from gpucore.ops.transformer.norm import norm as normalize
from gpucore.ops.transformer.prepare import Weight

_ROWS_AT_ONCE = 4096  # bounds the definition's dequantised copy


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
    slices = ((w, slice(row, row + _ROWS_AT_ONCE)) for w in weights for row in range(0, w.shape[0], _ROWS_AT_ONCE))
    y = np.hstack([x @ weight.values(rows).T for weight, rows in slices])
    if bias is not None:
        y += bias
    if gated:
        gate, up = np.split(y, 2, axis=1)
        y = ACTIVATION_FUNCTIONS[activation](gate) * up
    else:
        y = ACTIVATION_FUNCTIONS[activation](y)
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
    if activation not in ACTIVATION_FUNCTIONS:
        raise InvalidArgument(suggest("activation", str(activation), filter(None, ACTIVATION_FUNCTIONS)))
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


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    def weights(inputs: int, *kinds: tuple[int, dtypes.DType]) -> tuple[Weight, ...]:
        return tuple(Weight.sample(rng, (outputs, inputs), dtype) for outputs, dtype in kinds)

    for dtype in (*quants.QUANTIZED, dtypes.float32, dtypes.float16, dtypes.bfloat16):
        yield Example(sample(rng, (1, 512)), weights(512, (37, dtype)))
    for tokens in (1, 5, 70):  # a decoder's calls, for a token, a batch and a prefill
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


@attrs.frozen(slots=False)
class Projection:
    """The arguments of `linear` that stay the same from call to call. Calling it calls `linear`."""

    weights: tuple[Weight, ...]
    norm: Norm | None = None
    bias: Any = None
    activation: str | None = None
    gated: bool = False
    branch_norm: Norm | None = None
    post_norm: Norm | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Its fields, as keywords for `linear`."""
        return vars(self).copy()

    @property
    def epilogue(self) -> Epilogue:
        """What follows the matrix product, in the form that kernels take."""
        number = ACTIVATION_NUMBERS[self.activation]
        return Epilogue(self.bias, number, self.gated, None, self.branch_norm, self.post_norm)

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y: Tensor = linear(x, **self.arguments, residual=residual, out=out)
        return y


Fuses: TypeAlias = bool | Callable[[Tensor, Norm], bool]  # always, never, or for which x and norm
Fused: TypeAlias = Callable[[Tensor, tuple[Weight, ...], Norm | None, Epilogue, Tensor], None]


def fusing(*, norm: Fuses = False, branch_norm: Fuses = False, post_norm: Fuses = False) -> Callable[[Fused], Run]:
    """Makes an implementation of `linear` from `multiply(x, weights, norm, epilogue, out)`.

    That always fuses the bias, activation, gating and residual. It gets only the norms that it is declared to fuse, and
    never an empty `out`. The other norms run as ops before and after it.
    """
    fuses_norm, fuses_branch_norm, fuses_post_norm = map(_as_test, (norm, branch_norm, post_norm))

    def decompose(multiply: Fused) -> Run:
        @functools.wraps(multiply)
        def run(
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
            if norm and not fuses_norm(x, norm):
                x, norm = normalize(x, norm), None
            number = ACTIVATION_NUMBERS[activation]
            if branch_norm and not fuses_branch_norm(x, branch_norm):
                branch = out if residual is None else out.device.empty(out.shape, out.dtype, "branch")
                multiply(x, weights, norm, Epilogue(bias, number, gated), branch)
                normalize(branch, branch_norm, out=branch)
                if residual is not None:
                    add(residual, branch, out=out)
            elif post_norm and fuses_post_norm(x, post_norm):
                multiply(x, weights, norm, Epilogue(bias, number, gated, residual, branch_norm, post_norm), out)
                return
            else:
                multiply(x, weights, norm, Epilogue(bias, number, gated, residual, branch_norm), out)
            if post_norm:
                normalize(out, post_norm, out=out)

        return run

    return decompose


def _as_test(fuses: Fuses) -> Callable[[Tensor, Norm], bool]:
    return fuses if callable(fuses) else lambda x, norm: fuses
