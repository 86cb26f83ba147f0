"""`prefetch_experts`: a hint of which experts `mix_experts` will be given next."""

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import expect
from gpucore.ops.transformer.mix_experts import Experts, expect_experts


def _definition(experts: Experts, ids: Array) -> None:
    """Lets a device that is idle fetch one token's experts, `ids` [1, top_k], into its caches, the likeliest first.

    It changes no result, and an id may be any number.
    """


def _result(experts: Experts, ids: Tensor) -> None:
    expect_experts("experts", experts)
    expect("ids", ids, (1, None), dtypes.int32)


prefetch_experts = Op("prefetch_experts", _definition, _result)


@prefetch_experts.implement(priority=1)
def not_at_all(experts: Experts, ids: Tensor) -> None:
    pass
