"""`linear_pair`: the `linear` that ends one branch of a transformer, and the one that begins the next."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.launching import sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.everyday.elementwise import multiply
from gpucore.ops.transformer.linear import Projection, linear
from gpucore.ops.transformer.norm import Norm
from gpucore.ops.transformer.prepare import Weight


def _definition(
    x: Array, first: Projection, residual: Array, second: Projection, scale: Array | None = None
) -> tuple[Array, Array]:
    """`(first(x) + residual) * scale`, and `second` of that. `scale` is float32 [1]."""
    joined = linear.definition(x, **first.arguments, residual=residual)
    if scale is not None:
        joined *= scale
    return joined, linear.definition(joined, **second.arguments)


def _result(
    x: Tensor, first: Projection, residual: Tensor, second: Projection, scale: Tensor | None
) -> tuple[Spec, Spec]:
    if not isinstance(first, Projection) or not isinstance(second, Projection):
        raise InvalidArgument("first and second must each be a Projection(weights, ...)")
    expect("residual", residual)
    if scale is not None:
        expect("scale", scale, (1,), dtypes.float32)
        expect("residual", residual, None, dtypes.float32)
    *_, joined = linear.bind((x,), first.arguments | {"residual": residual})
    *_, product = linear.bind((residual,), second.arguments)
    return joined, product


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    def projection(inputs: int, *outputs: int, **more: Any) -> Projection:
        return Projection(tuple(Weight.sample(rng, (rows, inputs), dtypes.q8_0) for rows in outputs), **more)

    for tokens in (1, 5):
        first = projection(64, 288, branch_norm=Norm.sample(rng, 288))
        second = projection(288, 40, 40, norm=Norm.sample(rng, 288), activation="gelu_tanh", gated=True)
        yield Example(sample(rng, (tokens, 64)), first, sample(rng, (tokens, 288)), second)
    for scale, norm in (np.array([0.3], np.float32), Norm.sample(rng, 288)), (None, None):
        yield Example(sample(rng, (1, 64)), first, sample(rng, (1, 288)), projection(288, 40, norm=norm), scale)
    first, second = projection(64, 32, bias=sample(rng, (32,))), projection(32, 9, 5)
    yield Example(sample(rng, (1, 64)), first, sample(rng, (1, 32)), second)


linear_pair = Op("linear_pair", _definition, _result, examples=_examples)


def _tolerance(call: Call) -> float:
    """The second carries the error of the first on, and adds its own."""
    total = 0.0
    for x, projection in (call.x, call.first), (call.residual, call.second):
        if chosen := linear.explain(x, **projection.arguments).chosen:
            total += chosen.tolerance_for(linear.bind((x,), projection.arguments)[0])
    return total


@linear_pair.implement(tolerance=_tolerance)
def one_by_one(
    x: Tensor, first: Projection, residual: Tensor, second: Projection, scale: Tensor | None, out: tuple[Tensor, Tensor]
) -> None:
    second(scale_in_place(first(x, residual, out[0]), scale), out=out[1])


def scale_in_place(x: Tensor, scale: Tensor | None) -> Tensor:
    """By a float32 [1], if there is one."""
    if scale is not None:
        column = x.reshape(x.size, 1)
        multiply(column, scale, out=column)
    return x


class ResidualStream:
    """A transformer's residual stream, which branches read with `project` and write with `add`.

    A branch that ends in a norm is put off until the stream is next read, so that `linear_pair` can fuse the two.
    """

    def __init__(self, x: Tensor) -> None:
        """It may overwrite `x`."""
        self._x = x
        self._pending: tuple[Tensor, Projection] | None = None
        self._scale: Tensor | None = None  # of the stream, once the pending branch is added

    def project(self, projection: Projection, out: Tensor | None = None) -> Tensor:
        """`projection` of the stream."""
        if not self._pending or out is not None:  # `out` may share its memory with the pending branch
            return projection(self.tensor(), out=out)
        both: tuple[Tensor, Tensor] = linear_pair(*self._pending, self._x, projection, self._scale)
        self._x, product = both
        self._pending = self._scale = None
        return product

    def add(self, projection: Projection, y: Tensor) -> None:
        """Add `projection(y)` to the stream. `y` must keep its values until the stream is next used."""
        self.tensor()
        self._pending = y, projection
        if projection.post_norm or not projection.branch_norm:
            self.tensor()

    def scale(self, factor: Tensor) -> None:
        """Multiply the stream by a float32 [1]."""
        if self._pending and self._scale is None:
            self._scale = factor
        else:
            scale_in_place(self.tensor(), factor)

    def tensor(self) -> Tensor:
        """The stream with every branch added, which is all that a paused pass needs to keep."""
        if self._pending:
            y, projection = self._pending
            scale_in_place(projection(y, residual=self._x, out=self._x), self._scale)
            self._pending = self._scale = None
        return self._x
