"""`sample_steered`: `sample` from steered logits, with the log-probabilities of the model's own."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec
from gpucore.ops.transformer.log_probabilities import log_probabilities, ranking_specs
from gpucore.ops.transformer.sample import USUAL_OPTIONS, Sampler, sample
from gpucore.ops.transformer.steer import Steering, steer


def _definition(logits: Array, steering: Steering, sampler: Sampler, alternatives: int = 0) -> tuple[Array, Array]:
    """As `sample`, but that padding may get any results, and that a row with ids of -1 may change the sampler."""
    ids, _ = sample.definition(steer.definition(logits, steering), sampler)
    results: tuple[Array, Array] = log_probabilities.definition(logits, ids[:, 0], alternatives)
    return results


def _result(logits: Tensor, steering: Steering, sampler: Sampler, alternatives: int) -> tuple[Spec, Spec]:
    steer.bind((logits, steering), {})
    sample.bind((logits, sampler, alternatives), {})
    return ranking_specs(logits, alternatives)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for vocabulary, options, alternatives in (50_021, USUAL_OPTIONS[:1], 0), (9001, USUAL_OPTIONS, 3):
        rows, words = len(options), -(-vocabulary // 32)
        masks, seen = (rng.integers(0, 1 << 32, (count, words), np.uint32) for count in (2, rows))
        masks[1, 1:] = 0  # which leaves fewer tokens than top-k keeps
        biased = np.sort([rng.choice(vocabulary, 50, replace=False) for _ in options]).astype(np.int32).reshape(-1)
        starts, biases = np.arange(rows + 1, dtype=np.int32) * 50, 4 * rng.standard_normal(50 * rows, np.float32)
        steering = Steering(masks, np.arange(rows, dtype=np.int32) % 3, starts, biased, biases)
        positions, seeds = np.arange(rows, dtype=np.int32), rng.integers(0, 1 << 32, rows, np.uint32)
        sampler = Sampler(np.array(options, np.float32), seeds, seen, positions, np.zeros(rows, np.int32))
        yield Example(2 * rng.standard_normal((rows, vocabulary), np.float32), steering, sampler, alternatives)


sample_steered = Op("sample_steered", _definition, _result, examples=_examples)


@sample_steered.implement()
def one_by_one(
    logits: Tensor, steering: Steering, sampler: Sampler, alternatives: int, out: tuple[Tensor, Tensor]
) -> None:
    ids, _ = sample(steer(logits, steering), sampler)
    log_probabilities(logits, ids.reinterpret(dtypes.int32), alternatives, out=out)
