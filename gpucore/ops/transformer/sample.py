"""`sample`: the next token of each sequence, chosen on the device, which also moves the sequence on by one."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import WILD, portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.log_probabilities import by_rows_of, log_probabilities, ranking_specs

OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # off at 0, 0, 1, 0 and 1
_GOLDEN = np.uint32(0x9E3779B9)
_kernel = portable_kernel("transformer/sample.cu")


@attrs.frozen
class Sampler:
    """The state of each sequence. It is all in tensors, so that a recorded step can feed itself."""

    options: Any  # float32 [sequences, OPTIONS]
    seeds: Any  # uint32 [sequences]
    seen: Any  # uint32 [sequences, ceil(vocabulary / 32)]: bit `id % 32` of word `id // 32`; gains the new token
    positions: Any  # int32 [sequences], of the token that gave the logits; goes up by one. -1 is padding
    tokens: Any  # int32 [sequences]; becomes the new token


def _definition(logits: Array, sampler: Sampler, alternatives: int = 0) -> tuple[Array, Array]:
    """Ids, int32, and log-probabilities, float32, each [sequences, 1 + alternatives], from float32 logits.

    Column 0 is the chosen token, and the rest are the likeliest ones, best and then lowest id first.
    Log-probabilities are the model's own, before any option. Padding gets ids of 0. A row gets ids of -1 if a logit
    or an option is not finite, or the best logit after the penalty; or if its temperature is negative, its min_p above
    1 or its penalty not positive. Both get log-probabilities of 0, and leave the sampler as it is.
    """
    ids = np.zeros((len(logits), 1 + alternatives), np.int32)
    logprobs = np.zeros(ids.shape, np.float32)
    for index in np.flatnonzero(sampler.positions >= 0):
        token = _choose(logits[index], sampler, int(index))
        ids[index, None], logprobs[index, None] = log_probabilities.definition(
            logits[index, None], [token], alternatives
        )
        if token < 0:
            continue
        sampler.tokens[index] = token
        sampler.positions[index] += 1
        sampler.seen[index, token // 32] |= np.uint32(1 << token % 32)
    return ids, logprobs


def _choose(logits: Array, sampler: Sampler, index: int) -> int:
    """Each filter is a floor on the scores, so tokens that tie stay or go together. -1 if there is no choosing."""
    temperature, top_k, top_p, min_p, penalty = options = sampler.options[index]
    if not (np.isfinite(logits).all() and np.isfinite(options).all()) or temperature < 0 or min_p > 1 or penalty <= 0:
        return -1
    if penalty != 1:
        seen = np.unpackbits(sampler.seen[index].view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(seen, np.where(logits > 0, logits / penalty, logits * penalty), logits)
    if not np.isfinite(logits.max()):
        return -1
    if temperature == 0:
        return int(logits.argmax())

    scores = (logits - logits.max()) / temperature
    floor = np.log(min_p) if min_p > 0 else -np.inf
    if top_k > 0 or top_p < 1:
        ranked = np.sort(scores)[::-1]
        if 1 <= top_k < len(ranked):
            ranked = ranked[ranked >= ranked[int(top_k) - 1]]
        if top_p < 1:  # of what top-k left, the fewest that have this share of its mass
            mass = np.cumsum(np.exp(ranked), dtype=np.float64)
            ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
        floor = max(floor, ranked[-1])
    # The best score after adding Gumbel noise is a draw from the softmax, and small errors rarely change it.
    kept = np.flatnonzero(scores >= floor)
    key = _mix(_mix(sampler.seeds[index, None]) + sampler.positions[index, None].astype(np.uint32))
    uniform = ((_mix(key + kept.astype(np.uint32) * _GOLDEN) >> 9).astype(np.float32) + 0.5) / (1 << 23)
    return int(kept[np.argmax(scores[kept] - np.log(-np.log(uniform)))])


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser, on uint32."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ bits >> 16)


def _result(logits: Tensor, sampler: Sampler, alternatives: int) -> tuple[Spec, Spec]:
    specs = ranking_specs(logits, alternatives)
    sequences, vocabulary = logits.shape
    expect("sampler.options", sampler.options, (sequences, len(OPTIONS)), dtypes.float32)
    expect("sampler.seeds", sampler.seeds, (sequences,), dtypes.uint32)
    expect("sampler.seen", sampler.seen, (sequences, -(-vocabulary // 32)), dtypes.uint32)
    expect("sampler.positions", sampler.positions, (sequences,), dtypes.int32)
    expect("sampler.tokens", sampler.tokens, (sequences,), dtypes.int32)
    return specs


USUAL_OPTIONS: list[tuple[float, ...]] = [  # for examples
    (0, 0, 1, 0, 1),
    (0, 0, 1, 0, 1.8),
    (1, 0, 1, 0, 1),
    (0.8, 0, 0.9, 0, 1),
    (3, 0, 0.05, 0, 1),
    (5, 40, 1, 0, 1),
    (5, 1, 1, 0, 0.7),
    (4, 0, 1, 0.3, 1),
    (2, 300, 0.5, 0.02, 1.3),
    (1e-6, 1e6, 0, 0, 1),
]


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    options = USUAL_OPTIONS
    plain = (1, 0, 1, 0, 1)
    odd = [(*plain[:at], value, *plain[at + 1 :]) for at in range(5) for value in (np.nan, np.inf, -1, 0, 0.5, 2, 3e38)]
    odd[-1] = (1, 0, 1, 0, 2e-38)  # a penalty that makes logits overflow
    for vocabulary, rows, alternatives in [
        (50_021, options[3:4], 0),
        (9001, options * 2, 0),
        (45, options * 2 + odd, 5),
    ]:
        count = len(rows)
        logits = 2 * rng.standard_normal((count, vocabulary), np.float32)
        positions = rng.integers(0, 5000, count, np.int32)
        if count > 1:
            logits[0, [7, 30]] = 12
            logits[11, -1], logits[12, 3], logits[13, 20], positions[14] = np.nan, np.inf, -np.inf, -1
            positions[15:17], logits[-1] = WILD[1:3], 100 * logits[-1]
        seeds, seen = (rng.integers(0, 1 << 32, shape, np.uint32) for shape in (count, (count, -(-vocabulary // 32))))
        sampler = Sampler(np.array(rows, np.float32), seeds, seen, positions, np.zeros(count, np.int32))
        yield Example(logits, sampler, alternatives)


sample = Op("sample", _definition, _result, examples=_examples)


@sample.portable()
def by_blocks(logits: Tensor, sampler: Sampler, alternatives: int, out: tuple[Tensor, Tensor]) -> None:
    by_rows_of(logits, _kernel, *attrs.astuple(sampler, recurse=False), alternatives, *out)
