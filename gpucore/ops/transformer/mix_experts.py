"""`mix_experts`: each token through the experts that were chosen for it, and the weighted sum of what they give."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import InvalidArgument, ShapeMismatch, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.epilogue import ACTIVATIONS, GATINGS
from gpucore.ops.transformer.norm import Norm, expect_rms_norm
from gpucore.ops.transformer.prepare import Weight


@attrs.frozen
class Experts:
    """`count` gated MLPs. Each Weight has their matrices one below the other, and each float32 bias a row for each."""

    gate: Weight  # [count * inner, width]
    up: Weight  # [count * inner, width]
    down: Weight  # [count * width, inner]
    count: int
    activation: str = "silu"
    norm: Norm | None = None  # of their input
    gate_bias: Any = None  # [count, inner]
    up_bias: Any = None  # [count, inner]
    down_bias: Any = None  # [count, width]

    @property
    def inner(self) -> int:
        """The width of one expert's hidden layer."""
        return self.down.shape[1]

    @property
    def weights(self) -> tuple[Weight, Weight, Weight]:
        """The gate, up and down matrices, in that order."""
        return self.gate, self.up, self.down

    @property
    def activation_number(self) -> int:
        """Its name in kernels is at this place in `ACTIVATIONS`."""
        return ACTIVATIONS.index(self.activation.upper())

    def apply(self, expert: int, x: Array) -> Array:
        """The definition of one of them, for Experts of arrays and an x that has been through the norm."""

        def product(x: Array, weight: Weight, bias: Array | None) -> Array:
            rows = weight.shape[0] // self.count
            y: Array = x @ weight.values(slice(expert * rows, (expert + 1) * rows)).T
            return y if bias is None else y + bias[expert]

        gate, up = product(x, self.gate, self.gate_bias), product(x, self.up, self.up_bias)
        return product(GATINGS[self.activation](gate, up), self.down, self.down_bias)

    @classmethod
    def sample(
        cls, rng: "np.random.Generator", count: int, width: int, inner: int, *types: DType, **more: Any
    ) -> "Experts":
        """`types` has one for all three matrices, or one for the gate and up and another for down."""
        gate, up = (Weight.sample(rng, (count * inner, width), types[0]) for _ in range(2))
        return cls(gate, up, Weight.sample(rng, (count * width, inner), types[-1]), count, **more)

    @classmethod
    def sample_clamped(cls, rng: "np.random.Generator", count: int, width: int, inner: int, dtype: DType) -> "Experts":
        """As gpt-oss has them, with biases that reach the clamp."""
        gate, up = (rng.normal(0, 5, (count, inner)).astype(np.float32) for _ in range(2))
        biases = {"gate_bias": gate, "up_bias": up, "down_bias": sample(rng, (count, width))}
        norm = Norm.sample(rng, width)
        return cls.sample(rng, count, width, inner, dtype, activation="clamped_swiglu", norm=norm, **biases)


def _definition(x: Array, experts: Experts, ids: Array, scores: Array, residual: Array | None = None) -> Array:
    """For each row of x [tokens, width], `residual` plus each of its experts' results times that expert's score.

    `ids` and `scores` are [tokens, top_k], as from `route`. An id of no expert adds nothing.
    """
    x = experts.norm.apply(x) if experts.norm else x
    y = np.zeros_like(x)
    for expert in np.unique(ids[(ids >= 0) & (ids < experts.count)]).tolist():
        tokens, places = np.nonzero(ids == expert)
        np.add.at(y, tokens, scores[tokens, places, None] * experts.apply(expert, x[tokens]))
    return y if residual is None else y + residual


def expect_experts(name: str, experts: Experts, width: int | None = None) -> None:
    if not isinstance(experts, Experts) or not all(isinstance(each, Weight) for each in experts.weights):
        raise InvalidArgument(f"{name} must be Experts(gate, up, down, count, ...), with Weights from ops.prepare")
    count, inner = experts.count, experts.inner
    width = experts.gate.shape[1] if width is None else width
    if type(count) is not int or count < 1:
        raise InvalidArgument(f"{name}.count must be a positive whole number, not {count!r}")
    if experts.activation not in GATINGS:
        raise InvalidArgument(suggest("activation", str(experts.activation), GATINGS))
    expect_rms_norm(f"{name}.norm", experts.norm, width)
    for field, weight, bias, rows, inputs in [
        ("gate", experts.gate, experts.gate_bias, inner, width),
        ("up", experts.up, experts.up_bias, inner, width),
        ("down", experts.down, experts.down_bias, width, inner),
    ]:
        weight.expect(f"{name}.{field}")
        if weight.shape != (count * rows, inputs):
            raise ShapeMismatch(
                f"{name}.{field} has shape {list(weight.shape)}, but must be [{count * rows}, {inputs}]"
            )
        if bias is not None:
            expect(f"{name}.{field}_bias", bias, (count, rows), dtypes.float32)


def _result(x: Tensor, experts: Experts, ids: Tensor, scores: Tensor, residual: Tensor | None) -> Spec:
    tokens, width = expect("x", x, (None, None), dtypes.float32).shape
    expect_experts("experts", experts, width)
    expect("scores", scores, expect("ids", ids, (tokens, None), dtypes.int32).shape, dtypes.float32)
    if residual is not None:
        expect("residual", residual, x.shape, dtypes.float32)
    return Spec(x.shape, x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    def example(tokens: int, top_k: int, experts: Experts, *, residual: bool = False) -> Example:
        shape = tokens, experts.gate.shape[1]
        ids = np.argsort(rng.random((tokens, experts.count)))[:, :top_k].astype(np.int32)
        scores = rng.uniform(0.1, 1, ids.shape).astype(np.float32)
        return Example(sample(rng, shape), experts, ids, scores, sample(rng, shape) if residual else None)

    for tokens in (150, 5, 1):
        mixed = Experts.sample(rng, 6, 256, 96, dtypes.q4_k, dtypes.q8_0, norm=Norm.sample(rng, 256))
        yield example(tokens, 3, mixed, residual=True)
        yield example(tokens, 2, Experts.sample_clamped(rng, 4, 96, 160, dtypes.mxfp4))
    strays = np.array([[2, 2], [-1, 3], *zip(WILD, [0, 1, 2, 0], strict=True)], np.int32)
    for repeats in (8, 1):
        ids, few = np.tile(strays, (repeats, 1)), Experts.sample(rng, 3, 64, 32, dtypes.q8_0)
        yield Example(sample(rng, (len(ids), 64)), few, ids, rng.uniform(0.1, 1, ids.shape).astype(np.float32))
    yield example(3, 2, Experts.sample(rng, 3, 21, 5, dtypes.float32, activation="gelu_tanh"))


mix_experts = Op("mix_experts", _definition, _result, examples=_examples, in_place=["x", "residual"])
