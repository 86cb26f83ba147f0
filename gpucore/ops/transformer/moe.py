"""`moe`: a whole mixture-of-experts branch, from the residual stream and back into it."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.implementation import Call
from gpucore.ops.dispatch.launching import sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.everyday.elementwise import add
from gpucore.ops.transformer.linear import Projection, linear
from gpucore.ops.transformer.linear_pair import scale_in_place
from gpucore.ops.transformer.mix_experts import Experts, expect_experts, mix_experts
from gpucore.ops.transformer.norm import Norm, expect_rms_norm, norm
from gpucore.ops.transformer.prepare import Weight
from gpucore.ops.transformer.route import Router, expect_router, route


@attrs.frozen
class SharedExpert:
    """A gated MLP that every token goes through: `sigmoid(norm(x) @ gate.T) * down(up(x))`."""

    up: Projection  # gated, and with the norm
    down: Projection  # it may have a branch norm, if there is no gate
    gate: Any = None  # float32 [1, width]

    def as_routed(self) -> tuple[Router, Experts]:
        """One with a gate is a mixture of one expert."""
        (gate, up), (down,) = self.up.weights, self.down.weights
        router = Router(self.gate, 1, self.up.norm, scoring="sigmoid")
        return router, Experts(gate, up, down, 1, str(self.up.activation), self.up.norm)

    def __call__(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """What it gives for `x`, or `total` with that added in place."""
        if self.gate is None:
            return self.down(self.up(x), residual=total, out=total)
        router, single = self.as_routed()
        y: Tensor = mix_experts(x, single, *route(x, router), total, out=total)
        return y


def _definition(
    x: Array,
    router: Router,
    experts: Experts,
    shared: SharedExpert | None = None,
    routed_norm: Norm | None = None,
    branch_norm: Norm | None = None,
    scale: Array | None = None,
) -> Array:
    """`x + branch_norm(routed_norm(mix_experts(x, experts, *route(x, router))) + shared(x))`, for x [tokens, width].

    A `scale`, which is float32 [1], multiplies that sum.
    """
    y: Array = mix_experts.definition(x, experts, *route.definition(x, router))
    if routed_norm:
        y = routed_norm.apply(y)
    if shared and shared.gate is not None:
        gate, single = shared.as_routed()
        y += mix_experts.definition(x, single, *route.definition(x, gate))
    elif shared:
        y += linear.definition(linear.definition(x, **shared.up.arguments), **shared.down.arguments)
    y = x + (branch_norm.apply(y) if branch_norm else y)
    return y if scale is None else y * scale


def _expect_shared(shared: SharedExpert, width: int) -> None:
    if not isinstance(shared, SharedExpert) or not all(isinstance(p, Projection) for p in (shared.up, shared.down)):
        raise InvalidArgument("shared must be a SharedExpert(up, down, ...) of two Projections")
    up, down = shared.up, shared.down
    if len(up.weights) != 2 or up != Projection(up.weights, up.norm, activation=up.activation, gated=True):
        raise InvalidArgument("shared.up must be two gated weights, with nothing more than a norm and an activation")
    branch_norm = down.branch_norm if shared.gate is None else None
    if len(down.weights) != 1 or down != Projection(down.weights, branch_norm=branch_norm):
        raise InvalidArgument("shared.down must be one weight alone; with no gate it may have a branch norm")
    gate, single = shared.as_routed()
    expect_experts("shared", single, width)
    expect_rms_norm("shared.down.branch_norm", down.branch_norm, width)
    if shared.gate is not None:
        expect("shared.gate", gate.weight, (1, width), dtypes.float32)


def _result(
    x: Tensor,
    router: Router,
    experts: Experts,
    shared: SharedExpert | None,
    routed_norm: Norm | None,
    branch_norm: Norm | None,
    scale: Tensor | None,
) -> Spec:
    width = expect("x", x, (None, None), dtypes.float32).shape[1]
    expect_experts("experts", experts, width)
    if (count := expect_router("router", router, width)) != experts.count:
        raise ShapeMismatch(f"the router chooses among {count} experts, but there are {experts.count}")
    if shared is not None:
        _expect_shared(shared, width)
    expect_rms_norm("routed_norm", routed_norm, width)
    expect_rms_norm("branch_norm", branch_norm, width)
    if scale is not None:
        expect("scale", scale, (1,), dtypes.float32)
    return Spec(x.shape, x.dtype)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    width = 256

    def dense(inner: int, before: Norm, activation: str, after: Norm | None = None) -> tuple[Projection, Projection]:
        pair = tuple(Weight.sample(rng, (inner, width), dtypes.q4_k) for _ in range(2))
        down = Projection((Weight.sample(rng, (width, inner), dtypes.q8_0),), branch_norm=after)
        return Projection(pair, before, activation=activation, gated=True), down

    for tokens in (40, 3, 1):
        x, norms = sample(rng, (tokens, width)), [Norm.sample(rng, width) for _ in range(6)]
        router = Router.sample(rng, 8, width, 3, norm=norms[0])
        experts = Experts.sample(rng, 8, width, 256, dtypes.q4_k, norm=norms[0])
        yield Example(x, router, experts)  # Qwen3
        gate = Router.sample(rng, 1, width, 1).weight
        yield Example(x, router, experts, SharedExpert(*dense(256, norms[0], "silu"), gate))  # Qwen3.5

        router = Router.sample(rng, 8, width, 3, norm=norms[0], scales=rng.uniform(0.5, 1.5, 8).astype(np.float32))
        experts = Experts.sample(rng, 8, width, 96, dtypes.q4_k, dtypes.q8_0, activation="gelu_tanh", norm=norms[1])
        shared = SharedExpert(*dense(160, norms[2], "gelu_tanh", norms[3]))
        ending = {"routed_norm": norms[4], "branch_norm": norms[5], "scale": np.array([0.3], np.float32)}
        yield Example(x, router, experts, shared, **ending)  # Gemma 4

        experts = Experts.sample_clamped(rng, 4, 96, 160, dtypes.mxfp4)
        router = Router.sample(rng, 4, 96, 2, norm=experts.norm, bias=sample(rng, (4,)))
        yield Example(sample(rng, (tokens, 96)), router, experts)  # gpt-oss


moe = Op("moe", _definition, _result, examples=_examples, in_place=["x"])


def _tolerance(call: Call) -> float:
    """That of `mix_experts`. A shared expert's error is alike, and the residual has none."""
    x, shape = call.x, (len(call.x), call.router.top_k)
    arguments = x, call.experts, x.device.empty(shape, dtypes.int32), x.device.empty(shape)
    chosen = mix_experts.explain(*arguments).chosen
    return chosen.tolerance_for(mix_experts.bind(arguments, {})[0]) if chosen else 0


@moe.implement(tolerance=_tolerance)
def one_by_one(
    x: Tensor,
    router: Router,
    experts: Experts,
    shared: SharedExpert | None,
    routed_norm: Norm | None,
    branch_norm: Norm | None,
    scale: Tensor | None,
    out: Tensor,
) -> None:
    ids, scores = route(x, router)
    if not (shared or routed_norm or branch_norm):
        scale_in_place(mix_experts(x, experts, ids, scores, x, out=out), scale)
        return
    y = mix_experts(x, experts, ids, scores)
    if routed_norm:
        norm(y, routed_norm, out=y)
    if shared:
        shared(x, y)
    if branch_norm:
        norm(y, branch_norm, out=y)
    scale_in_place(add(x, y, out=out), scale)
