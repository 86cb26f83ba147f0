"""From logits to tokens: what the sampler needs to know of each sequence, and what it gives back."""

import operator
from collections.abc import Iterator

import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.llm.inputs import Fields, Inputs
from gpucore.llm.request import ScoredToken, Sequence
from gpucore.llm.steering import Guide
from gpucore.ops.transformer.log_probabilities import log_probabilities
from gpucore.ops.transformer.sample import OPTIONS
from gpucore.ops.transformer.steer import Steering, steer

_COLDEST = 1e-20  # below this a temperature is 0, so that no score overflows
_options_of = operator.attrgetter(*OPTIONS)


def sampler_fields(rows: int) -> Fields:
    return {
        "tokens": ((rows,), dtypes.int32),
        "positions": ((rows,), dtypes.int32),
        "seeds": ((rows,), dtypes.uint32),
        "options": ((rows, len(OPTIONS)), dtypes.float32),
    }


def sampling_options(sequence: Sequence) -> tuple[float, ...]:
    temperature, *rest = _options_of(sequence.options)
    return temperature if temperature > _COLDEST else 0, *rest


def feed_seen(seen: Tensor, sampled: list[Sequence | None]) -> None:
    """Queue the ids that each row penalises. All passes share this memory, so no other may run in between."""
    for row, sequence in enumerate(sampled):
        if sequence and sequence.options.repetition_penalty != 1:
            flags = np.zeros(32 * seen.shape[1], bool)
            flags[sequence.ids + sequence.draft[: row - sampled.index(sequence)]] = True
            seen[row].write(np.packbits(flags, bitorder="little").view(np.uint32), wait=False)


def sample_steered(
    logits: Tensor, sampler: ops.Sampler, sampled: list[Sequence | None], out: tuple[Tensor, Tensor]
) -> None:
    """As `ops.sample`, under each sequence's guide. The log-probabilities are still the model's own."""
    ops.sample(steer(logits, _steering(logits, sampled)), sampler)
    log_probabilities(logits, sampler.tokens, out[0].shape[1] - 1, out=out)


def _steering(logits: Tensor, sampled: list[Sequence | None]) -> Steering:
    """A constraint that fails ends its own sequence."""
    rows, words = len(logits), -(-logits.shape[1] // 32)
    masks: dict[int, Array] = {}
    done: set[Sequence] = set()  # one with a draft has several rows
    counts, ids, biases = np.zeros(rows, int), [], []
    for row, sequence in enumerate(sampled):
        if not sequence or sequence.finish_reason or not (guide := sequence.guide) or sequence in done:
            continue
        done.add(sequence)
        try:
            guide.follow(sequence.ids, sequence.prompt_tokens)
            for offset, (ahead, mask) in enumerate(_along_draft(guide, sequence.draft, words)):
                if mask is not None:
                    masks[row + offset] = mask
                counts[row + offset] = len(ahead.ids)
                ids.append(ahead.ids)
                biases.append(ahead.biases)
        except Exception as error:
            sequence.finish("error", error)

    total = int(counts.sum())
    room = 1 << total.bit_length()  # few sizes, so that the op's dispatch is remembered
    fields: Fields = {
        "masks": ((len(masks), words), dtypes.uint32),
        "mask_of": ((rows,), dtypes.int32),
        "starts": ((rows + 1,), dtypes.int32),
        "ids": ((room,), dtypes.int32),
        "biases": ((room,), dtypes.float32),
    }
    inputs = Inputs(logits.device, fields)
    host = inputs.blank()
    host["mask_of"][:] = -1
    for index, (row, mask) in enumerate(masks.items()):
        host["mask_of"][row], host["masks"][index] = index, mask
    if total:
        host["starts"][1:] = counts.cumsum()
        host["ids"][:total], host["biases"][:total] = np.concatenate(ids), np.concatenate(biases)
    inputs.send()
    return Steering(**{name: inputs[name] for name in fields})


def _along_draft(guide: Guide, draft: list[int], words: int) -> Iterator[tuple[Guide, Array | None]]:
    """The guide and the mask for each of a sequence's rows, up to a drafted token that is not allowed."""
    for token in [*draft, None]:
        mask = None
        if guide.constraint:
            guide.constraint.write_mask(mask := np.zeros(words, np.uint32))
        yield guide, mask
        if token is None or (mask is not None and not mask[token // 32] >> token % 32 & 1):
            return
        guide = guide.assuming(token)


def take_scores(sequence: Sequence, logits: Tensor, start: int) -> bool:
    """Keep what it wants of the logits of its positions from `start` on. False if they are not finite."""
    end = start + len(logits)
    if sequence.logits is not None:
        return bool(np.isfinite(logits.numpy(sequence.logits[start:end])).all())
    following = logits.device.asarray(sequence.ids[start + 1 : end + 1], dtypes.int32)
    alternatives = min(sequence.options.logprobs, logits.shape[1])
    ids, logprobs = (each.numpy().tolist() for each in log_probabilities(logits, following, alternatives))
    sequence.prompt_logprobs[start:] = map(ScoredToken.of, ids, logprobs)
    return all(row[0] >= 0 for row in ids)
