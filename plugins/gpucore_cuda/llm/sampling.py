"""`sample` in one launch."""

import attrs

from gpucore import Tensor, ops
from gpucore_cuda.llm.support import GATE, kernel

_sample = kernel("sample.cu")


@ops.sample.implement(**GATE)
def by_cluster(logits: Tensor, sampler: ops.Sampler, alternatives: int, out: tuple[Tensor, Tensor]) -> None:
    sequences, vocabulary = logits.shape
    cluster = 8 if logits.device.supports("cuda.clusters") else 1  # the largest that every such card allows
    kernel, state = _sample.specialize(CLUSTER=cluster), attrs.astuple(sampler, recurse=False)
    kernel(logits, vocabulary, *state, *out, 1 + alternatives, grid=sequences * cluster, block=1024)
