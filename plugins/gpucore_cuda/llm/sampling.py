"""`sample` and `sample_steered` in one launch."""

import attrs

from gpucore import Tensor, ops
from gpucore_cuda.llm.support import GATE, kernel

_sample = kernel("sample.cu")
_UNSTEERED = None, 0, None, None, None, None, 0, 0.0


@ops.sample.implement(**GATE)
def by_cluster(logits: Tensor, sampler: ops.Sampler, alternatives: int, out: tuple[Tensor, Tensor]) -> None:
    steered_by_cluster(logits, None, sampler, alternatives, out)


@ops.sample_steered.implement(**GATE)
def steered_by_cluster(
    logits: Tensor, steering: ops.Steering | None, sampler: ops.Sampler, alternatives: int, out: tuple[Tensor, Tensor]
) -> None:
    sequences, vocabulary = logits.shape
    cluster = 8 if logits.device.supports("cuda.clusters") else 1  # the largest that every such card allows
    kernel = _sample.specialize(CLUSTER=cluster, STEERED=steering is not None)
    state = *(steering.arguments if steering else _UNSTEERED), *attrs.astuple(sampler, recurse=False)
    kernel(logits, vocabulary, *state, *out, 1 + alternatives, grid=sequences * cluster, block=1024)
