"""Speculative decoding: when to draft, from what, and how many tokens.

A pass samples after each drafted token just as a step would, with the same noise, and a draft stands for as long as it
has the tokens that were sampled. So drafts never change what is sampled. Every choice here rests on counts and none on
a clock, so that a seed repeats its text.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpucore.core.features import Feature
from gpucore.llm.draft_model import DraftModel
from gpucore.llm.lookup import Acceptance, PromptLookup
from gpucore.llm.pages import Pages
from gpucore.llm.plan import DRAFT_SLOTS, VERIFIED_TOKENS
from gpucore.llm.request import Sequence
from gpucore.llm.runner import Runner
from gpucore.models.blocks import MixtureOfExperts
from gpucore.models.loading import tensors_in
from gpucore.models.model import Layer
from gpucore.models.mtp import ModelWithMTP
from gpucore.models.offload import Offloaded

_LEAST_CHANCE = 0.4  # of a guess that is worth a place in a pass
_LEAST_GAIN = 1.1  # the estimates are rough, and speculation should never cost speed
_FULL_PASSES = 1, 3, 7, 15  # lengths of draft that fill the kernels' tiles, and keep the shapes to record few
_OWN_EXPERTS = 0.4  # the share of a token's experts that no other in its pass has; 0.2 was measured with 8 of 32
_OWN_ON_HOST = 0.7  # the same for offloaded experts, which are of larger models, with many more of them
_HOST_SLOWER = 10  # than a GPU, at reading weights: from 6 on a desktop to 24 beside an H100
_MODEL_PRIOR = 0.8
_RESTS = 16, 512  # tokens: the first and the longest that a model waits after its drafts stopped paying


class _Costs(NamedTuple):
    verifying: float  # a pass that verifies, with no draft in it, in plain steps of the same batch
    token: float  # each further token in a pass, in plain steps of one sequence
    # Fixed times, as the bytes that the device could read meanwhile:
    layer_bytes: float = 0  # of starting a layer's kernels
    host_bytes: float = 0  # of the host's work for each sequence, and for three more, since it cannot be done ahead


# Measured with Llama 8B and SmolLM2-360M, on an H100 through CUDA and OpenCL and on two Zen 5 cores.
_TENSOR_CORES, _OTHER_GPU, _CPU = _Costs(1.25, 0.01, 30e6, 120e6), _Costs(1.0, 0.33, 30e6, 50e6), _Costs(1.1, 0.075)


class _Choice(NamedTuple):
    gain: float  # in speed, over plain steps
    length: int  # of each draft
    sequences: list[Sequence]


_NONE = _Choice(_LEAST_GAIN, 0, [])


class _Trials:
    """How a model's drafts have fared for one sequence. They can only be judged by trying them."""

    def __init__(self) -> None:
        self.acceptance = Acceptance(_MODEL_PRIOR)
        self._rest, self._resumes = _RESTS[0], 0

    def chance(self, tokens: int) -> float:
        """For the draft after so many tokens."""
        if not self._resumes:
            return self.acceptance.chance
        return _MODEL_PRIOR if tokens >= self._resumes else 0

    def judge(self, drafted: int, accepted: int) -> None:
        for index in range(min(accepted + 1, drafted)):
            self.acceptance.count(index < accepted)

    def back_off(self, tokens: int, paying: bool) -> None:
        self._resumes = 0 if paying else tokens + self._rest
        self._rest = _RESTS[0] if paying else min(2 * self._rest, _RESTS[1])


class Speculator:
    """Drafts come from a sequence's own text, or from a model: a smaller one if there is any, or else the MTP layer."""

    def __init__(self, runner: Runner, pages: Pages, draft: Runner | None) -> None:
        self._runner, self._pages = runner, pages
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()
        self._trials: WeakKeyDictionary[Sequence, _Trials] = WeakKeyDictionary()
        self._draft_model = draft and DraftModel(draft, runner.workspace.model.architecture.vocabulary)
        self._by_model: dict[Sequence, tuple[int, int]] = {}  # the last drafts' lengths, and `accepted` before them

        model = runner.workspace.model
        on_gpu = _TENSOR_CORES if runner.device.supports(Feature.TENSOR_CORES) else _OTHER_GPU
        costs = on_gpu if runner.asynchronous else _CPU
        on_host = _HOST_SLOWER * sum(map(_offloaded_bytes, model.layers))
        step = _step_bytes(model.layers, model.lm_head, costs) + on_host
        costs = _beside_host(costs, on_host / step, model.layers)
        routed = sum(_routed_bytes(layer)[0] for layer in model.layers)
        self._verifying, self._token_cost = costs.verifying, costs.token + _OWN_EXPERTS * routed / step
        self._host_cost = costs.host_bytes / step
        self._draft_cost = 0.0  # of a model's step; 0 with no model
        if draft:
            self._draft_cost = _step_bytes(draft.workspace.model.layers, draft.workspace.model.lm_head, costs) / step
        elif isinstance(model, ModelWithMTP):
            self._draft_cost = _step_bytes([model.layer], model.lm_head, costs) / step
        recurrent = runner.plan.state_slots or (draft and draft.plan.state_slots)
        self._most_drafted = DRAFT_SLOTS if recurrent else VERIFIED_TOKENS
        self._most_by_model = (draft or runner).plan.max_sequences

    def expects(self, batch: list[Sequence]) -> bool:
        """Whether there may be drafts after the next token, so that no step should be queued ahead."""
        willing = _willing(batch, ahead=1)
        return bool(
            self._choose_lookup(willing, len(batch)).length or self._choose_model(willing, len(batch), 1).length
        )

    def draft(self, batch: list[Sequence]) -> bool:
        """Give them drafts, if they would gain. False if a lone one should wait for the draft model instead.

        Where steps are queued ahead, it drafts only if `expects` would have said so a token ago. Else the text would
        depend on how it is read.
        """
        self._judge()
        if self._draft_model:
            self._draft_model.keep_only(batch)
        willing, size = _willing(batch), len(batch)
        by_lookup, by_model = self._choose_lookup(willing, size), self._choose_model(willing, size)
        if (
            by_lookup.length
            and self._runner.asynchronous
            and not self._choose_lookup(willing, size, before=True).length
        ):
            by_lookup = _NONE
        choice = by_model if by_model.gain > by_lookup.gain else by_lookup
        count = min([choice.length, *(each.end - len(each.ids) - 1 for each in choice.sequences)])
        chosen = [each for each in choice.sequences if self._pages.grow(each, len(each.ids) + count)]
        if choice is by_lookup or not chosen:
            for sequence in chosen:
                sequence.draft = self._lookups[sequence].draft(sequence.ids, count)
            return True
        model = self._draft_model
        if model:
            drafts = model.draft(chosen, count)
        else:
            drafts = dict(zip(chosen, self._runner.propose(chosen, count, mtp=True), strict=True))
        for sequence, draft in drafts.items():
            sequence.draft, self._by_model[sequence] = draft, (len(draft), sequence.accepted)
        return not (model and size == 1 and model.is_behind(chosen[0]))

    def _judge(self) -> None:
        """Count how the model's last drafts fared."""
        for sequence, (drafted, before) in self._by_model.items():
            trials = self._trials[sequence]
            trials.judge(drafted, sequence.accepted - before)
            paying = self._best([(sequence, trials.acceptance.chance)], 1, self._draft_cost).length
            trials.back_off(len(sequence.tokens), bool(paying))
        self._by_model.clear()

    def _choose_lookup(self, willing: list[Sequence], size: int, *, before: bool = False) -> _Choice:
        chances = []
        for sequence in willing:
            if not (lookup := self._lookups.get(sequence)):
                for finished in [each for each in self._lookups if each.finish_reason]:
                    del self._lookups[finished]  # or a reply that is kept would keep its index
                lookup = self._lookups[sequence] = PromptLookup(sequence.ids[: sequence.prompt_tokens])
            lookup.follow(sequence.ids)
            chances.append((sequence, lookup.chance_before if before else lookup.chance))
        return self._best(chances, size, 0)

    def _choose_model(self, willing: list[Sequence], size: int, ahead: int = 0) -> _Choice:
        chances = [
            (sequence, self._trials.setdefault(sequence, _Trials()).chance(len(sequence.tokens) + ahead))
            for sequence in (willing[: self._most_by_model] if self._draft_cost else ())
        ]
        return self._best(chances, size, self._draft_cost)

    def _best(self, chances: list[tuple[Sequence, float]], size: int, draft_cost: float) -> _Choice:
        """A batch takes as long as its slowest sequence, so it drafts only where all would gain."""
        if len(chances) < size or (least := min(chance for _, chance in chances)) < _LEAST_CHANCE:
            return _NONE
        longest = min(VERIFIED_TOKENS - size, self._most_drafted) // size
        fixed = self._verifying + self._host_cost * (size + 3)
        each_token = draft_cost + size * self._token_cost / (1 + (size - 1) * self._token_cost)
        gain, length = _best_length(round(least, 2), longest, fixed, each_token, free=not draft_cost)
        return _Choice(gain, length, [sequence for sequence, _ in chances]) if gain > _LEAST_GAIN else _NONE


@functools.lru_cache(4096)  # the device waits while this runs
def _best_length(chance: float, longest: int, fixed: float, each: float, *, free: bool) -> tuple[float, int]:
    """The most that a sequence can gain, and by which length of draft. `free` ones cost nothing to make."""
    best, tokens = (0.0, 0), 1.0
    for length in range(1, longest + 1):
        tokens += chance**length
        if not free or length in _FULL_PASSES or length == longest:
            best = max(best, (tokens / (fixed + length * each), length))
    return best


def _willing(batch: list[Sequence], ahead: int = 0) -> list[Sequence]:
    """Those that can take a draft after so many more tokens. A large batch has no room for any, and little to gain."""
    if 2 * len(batch) > VERIFIED_TOKENS:
        return []
    return [s for s in batch if s.options.speculate and len(s.tokens) + ahead > 1 and len(s.ids) + ahead < s.end - 1]


def _routed_bytes(layer: Layer) -> tuple[float, float]:
    """Of its experts or offloaded weights: those that the device reads for a token, and all."""
    if isinstance(block := layer.feed_forward, Offloaded):
        return 0, _nbytes(block.bulk)
    if not isinstance(block, MixtureOfExperts):
        return 0, 0
    stored = _nbytes(block.experts)
    return stored * block.sizes.top_k / block.sizes.count, stored


def _offloaded_bytes(layer: Layer) -> float:
    """That the host reads for a token."""
    block = layer.feed_forward
    return _nbytes(block.bulk) * block.share_read if isinstance(block, Offloaded) else 0


def _beside_host(costs: _Costs, share: float, layers: Iterable[Layer]) -> _Costs:
    """Those of a model that spends this share of a step on the host."""
    routed = any(isinstance(block := layer.feed_forward, Offloaded) and block.share_read < 1 for layer in layers)
    return costs._replace(
        verifying=(1 - share) * costs.verifying + share,
        token=(1 - share) * costs.token + share * (_OWN_ON_HOST if routed else _CPU.token),
    )


def _step_bytes(layers: Iterable[Layer], head: object, costs: _Costs) -> float:
    """A step's time, as the bytes that the device would read in it."""
    total = float(_nbytes(head))
    for layer in layers:
        read, stored = _routed_bytes(layer)
        total += _nbytes(layer) - stored + read + costs.layer_bytes
    return total


def _nbytes(record: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(record))
