"""`linear_pair` for one token: the second product norms the branch and adds it, which saves a launch between them."""

import attrs

from gpucore import Tensor, ops
from gpucore.ops import Projection, rms_arguments
from gpucore_cuda.llm.linear import NormAdd, in_vectors, multiply_vector, tiled
from gpucore_cuda.llm.plans import MAX_NORM_ADD, Job, VectorPlan, plan_vector
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE


def _plan(residual: Tensor, second: Projection) -> VectorPlan | None:
    job = Job.of(second.weights, second.gated)
    fits = job.fuses and any(job.rows) and 0 < job.inputs <= MAX_NORM_ADD
    return plan_vector(residual.device, job, True) if fits else None


def _serves(call: ops.Call) -> bool:
    residual, second = call.residual, call.second
    return (
        len(residual) == 1
        and tiled(residual, second.weights)
        and not (call.first.post_norm or second.branch_norm or second.post_norm)
        and call.first.branch_norm is not None
        and all(norm.is_rms and in_vectors(residual, norm) for norm in (call.first.branch_norm, second.norm) if norm)
        and (call.out is None or call.out[0].aligned)
        and _plan(residual, second) is not None
    )


@ops.linear_pair.implement(**GATE, when=_serves, tolerance=lambda call: FLOAT16_ARITHMETIC * (2 + call.second.gated))
def fusing_norm_add(
    x: Tensor, first: Projection, residual: Tensor, second: Projection, scale: Tensor | None, out: tuple[Tensor, Tensor]
) -> None:
    branch, plan = attrs.evolve(first, branch_norm=None)(x), _plan(residual, second)
    assert plan
    norm_add = NormAdd(*rms_arguments(first.branch_norm), residual, scale, out[0])
    multiply_vector(branch, second.weights, second.norm, second.epilogue, out[1], plan, norm_add)
