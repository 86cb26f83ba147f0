"""From logits to tokens: what the sampler needs to know of each sequence, and what it gives back."""

import operator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.llm.inputs import Fields, Inputs
from gpucore.llm.request import ScoredToken, Sequence
from gpucore.llm.steering import Guide
from gpucore.ops.transformer.log_probabilities import log_probabilities
from gpucore.ops.transformer.sample import OPTIONS
from gpucore.ops.transformer.steer import Steering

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


class SteeringInputs:
    """Takes the guides' masks and biases to the device, for some logits."""

    def __init__(self, logits: Tensor) -> None:
        self._device, self._rows, self._words = logits.device, len(logits), -(-logits.shape[1] // 32)
        self._resize(0, 1)

    def feed(self, sampled: list[Sequence | None]) -> Steering:
        guides, masks = self._gather(sampled)
        counts = [len(guides[row].ids) if row in guides else 0 for row in range(self._rows)]
        total, room = sum(counts), len(self._steering.ids)
        if len(masks) != len(self._steering.masks) or total > room:
            self._resize(len(masks), max(room, 1 << total.bit_length()))
        host = self._inputs.blank()
        host["mask_of"].fill(-1)
        for index, (row, mask) in enumerate(masks.items()):
            host["mask_of"][row], host["masks"][index] = index, mask
        if total:
            host["starts"][1:] = np.cumsum(counts)
            host["ids"][:total] = np.concatenate([guide.ids for guide in guides.values()])
            host["biases"][:total] = np.concatenate([guide.biases for guide in guides.values()])
        self._inputs.send()
        return self._steering

    def _gather(self, sampled: list[Sequence | None]) -> tuple[dict[int, Guide], dict[int, Array]]:
        """By row. A constraint that fails ends its own sequence."""
        guides, masks = {}, {}
        for first, sequence in enumerate(sampled):
            again = first and sampled[first - 1] is sequence  # one with a draft has several rows
            if not sequence or again or sequence.finish_reason or not sequence.guide:
                continue
            try:
                sequence.guide.follow(sequence.ids, sequence.prompt_tokens)
                for row, (guide, mask) in enumerate(_along_draft(sequence.guide, sequence.draft, self._words), first):
                    guides[row] = guide
                    if mask is not None:
                        masks[row] = mask
            except Exception as error:
                sequence.finish("error", error)
        return guides, masks

    def _resize(self, masks: int, biases: int) -> None:
        fields: Fields = {
            "masks": ((masks, self._words), dtypes.uint32),
            "mask_of": ((self._rows,), dtypes.int32),
            "starts": ((self._rows + 1,), dtypes.int32),
            "ids": ((biases,), dtypes.int32),
            "biases": ((biases,), dtypes.float32),
        }
        self._inputs = Inputs(self._device, fields)
        self._steering = Steering(**{name: self._inputs[name] for name in fields})


def _along_draft(guide: Guide, draft: list[int], words: int) -> list[tuple[Guide, Array | None]]:
    """The guide and the mask for each of a sequence's rows, up to a drafted token that is not allowed."""
    rows = []
    for token in [*draft, None]:
        mask = None
        if guide.constraint:
            guide.constraint.write_mask(mask := np.zeros(words, np.uint32))
        rows.append((guide, mask))
        if token is None or (mask is not None and not mask[token // 32] >> token % 32 & 1):
            break
        guide = guide.assuming(token)
    if guide.constraint and len(rows) > 1:
        guide.constraint.rollback(len(rows) - 1)
    return rows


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
