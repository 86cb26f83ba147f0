"""`route`: which experts each token goes to, and how much each of them counts."""

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias, get_args

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.norm import Norm, expect_rms_norm

# A softmax over the chosen experts is one over all of them, renormalised.
Scoring: TypeAlias = Literal["softmax_of_chosen", "softmax_of_all", "sigmoid"]


@attrs.frozen
class Router:
    """It chooses the `top_k` experts with the largest logits, `norm(x) @ weight.T + bias`. Its tensors are float32."""

    weight: Any  # [experts, width]; no Weight, which a backend may narrow
    top_k: int
    norm: Norm | None = None
    bias: Any = None  # [experts]
    scoring: Scoring = "softmax_of_chosen"  # what makes scores of the logits
    scales: Any = None  # [experts], which multiply the scores

    @classmethod
    def sample(cls, rng: "np.random.Generator", experts: int, width: int, top_k: int, **more: Any) -> "Router":
        """A router with random weights, for an op's examples."""
        return cls(rng.normal(0, width**-0.5, (experts, width)).astype(np.float32), top_k, **more)


def _definition(x: Array, router: Router) -> tuple[Array, Array]:
    """The ids and the scores, both [tokens, top_k], of the experts for each row of x [tokens, width].

    The best comes first, and of equals the lower id. A logit that is NaN ranks as -inf, so every id names an expert.
    """
    logits = (router.norm.apply(x) if router.norm else x) @ router.weight.T
    if router.bias is not None:
        logits += router.bias
    ids = np.argsort(np.where(np.isnan(logits), np.inf, -logits), axis=1, kind="stable")[:, : router.top_k]
    chosen = np.take_along_axis(logits, ids, axis=1)
    if router.scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-chosen))
    else:
        rivals, best = logits if router.scoring == "softmax_of_all" else chosen, chosen[:, :1]
        scores = np.exp(chosen - best) / np.exp(rivals - best).sum(axis=1, keepdims=True)
    return ids.astype(np.int32), scores if router.scales is None else scores * router.scales[ids]


def expect_router(name: str, router: Router, width: int) -> int:
    """Gives its number of experts."""
    if not isinstance(router, Router):
        raise InvalidArgument(f"{name} must be a Router(weight, top_k, ...), not {type(router).__name__}")
    experts = len(expect(f"{name}.weight", router.weight, (None, width), dtypes.float32))
    if type(router.top_k) is not int or not 0 < router.top_k <= experts:
        raise InvalidArgument(f"{name}.top_k must be from 1 to its {experts} experts, not {router.top_k!r}")
    if router.scoring not in get_args(Scoring):
        raise InvalidArgument(suggest("scoring", str(router.scoring), get_args(Scoring)))
    expect_rms_norm(f"{name}.norm", router.norm, width)
    for field, vector in ("bias", router.bias), ("scales", router.scales):
        if vector is not None:
            expect(f"{name}.{field}", vector, (experts,), dtypes.float32)
    return experts


def _result(x: Tensor, router: Router) -> tuple[Spec, Spec]:
    tokens, width = expect("x", x, (None, None), dtypes.float32).shape
    expect_router("router", router, width)
    return Spec((tokens, router.top_k), dtypes.int32), Spec((tokens, router.top_k), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    yield Example(sample(rng, (1, 256)), Router.sample(rng, 256, 256, 8, norm=Norm.sample(rng, 256)))
    yield Example(sample(rng, (37, 96)), Router.sample(rng, 32, 96, 4, bias=sample(rng, (32,))))
    scaled = Router.sample(rng, 5, 21, 5, norm=Norm.sample(rng, 21), scales=sample(rng, (5,)))
    yield Example(sample(rng, (3, 21)), scaled)
    yield Example(sample(rng, (3, 64)), Router.sample(rng, 70, 64, 3, scoring="softmax_of_all"))
    yield Example(sample(rng, (3, 64)), Router.sample(rng, 1, 64, 1, scoring="sigmoid"))
    # Ties, and a token that is NaN.
    x, bias = np.zeros((2, 64), np.float32), rng.integers(0, 8, 40).astype(np.float32)
    x[1, 7] = np.nan
    yield Example(x, Router.sample(rng, 40, 64, 8, bias=bias))


route = Op("route", _definition, _result, examples=_examples)
