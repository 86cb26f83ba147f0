"""Queues passes on the device, in few enough shapes that recorded graphs serve nearly all of them."""

import itertools
from typing import NamedTuple

import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.streams import Event
from gpucore.llm.model import Model
from gpucore.llm.passes import Pass, PassShape, Workspace
from gpucore.llm.plan import MemoryPlan, pages_for, recorded_tokens
from gpucore.llm.request import MAX_ALTERNATIVES, Sequence
from gpucore.ops import PAGE, KVCache

_LARGEST_RECORDED = 1024  # tokens; the host queues a longer pass faster than the device runs it
_MAX_KEPT = 32


class Flight(NamedTuple):
    """A pass that has been queued."""

    sampled: list[Sequence | None]  # by row; None where a prompt goes on
    results: Array
    done: Event

    def land(self) -> tuple[list[list[int]], list[list[float]]]:
        """Wait for its ids and log-probabilities."""
        self.done.synchronize()
        return self.results[0].tolist(), self.results[1].view(np.float32).tolist()


class Runner:
    def __init__(self, model: Model, plan: MemoryPlan, device: Device) -> None:
        self.plan, self.device = plan, device
        self.asynchronous = device.info.kind != "cpu"  # so padding is cheap, and a step can be queued early
        architecture, most = model.architecture, plan.max_sequences
        shape = plan.cache_tokens // PAGE, architecture.kv_heads, PAGE, architecture.head_size
        self.workspace = Workspace(
            model,
            tuple(KVCache(*(device.empty(shape, dtypes.float16, "KV cache") for _ in "kv")) for _ in model.layers),
            device.empty((most, architecture.vocabulary), name="logits"),
            device.zeros((most, -(-architecture.vocabulary // 32)), dtypes.uint32, "seen tokens"),
        )
        # Steps land in two places by turns, so that the host can read one while the device fills the other.
        size = 2 * most * (1 + MAX_ALTERNATIVES)
        mapped = [landing for _ in range(2) if (landing := device.mapped(size, np.int32))]
        staged = device.empty(size, np.int32, "sampled tokens")
        self._landings = mapped or [(device.pinned(size, np.int32), staged) for _ in range(2)]
        self._copied, self._turn = not mapped, 0
        self._kept: dict[PassShape, Pass] = {}  # least recently used first
        self._stepping: tuple[list[Sequence], Pass] | None = None  # what the device is ready to go on with

    def prompt(self, sequences: list[Sequence], counts: list[int]) -> Flight:
        """Queue the next `counts` tokens of each sequence. Those that reach their end sample."""
        sampled = [s if count == s.pending else None for s, count in zip(sequences, counts, strict=True)]
        self._stepping = None
        each, known = self._pass(self._shape(sequences, counts, prompt=True, samples=any(sampled)))
        each.feed(sequences, counts)
        return self._queue(each, known, sequences, counts, sampled)

    def can_go_on(self, sequences: list[Sequence]) -> bool:
        """Whether a step for them needs nothing that the one before has yet to tell the host."""
        if not self._stepping or self._stepping[0] != sequences:
            return False
        return max(sequence.cached for sequence in sequences) < self._stepping[1].shape.pages * PAGE

    def step(self, sequences: list[Sequence]) -> Flight:
        """Queue one token of each sequence."""
        counts = [1] * len(sequences)
        if self._stepping and self.can_go_on(sequences):
            each, known = self._stepping[1], True
            if any(sequence.cached % PAGE == 0 for sequence in sequences):
                each.feed_tables(sequences)
        else:
            self._stepping = None
            each, known = self._pass(self._shape(sequences, counts, prompt=False, samples=True))
            each.feed(sequences, counts)
            self._stepping = list(sequences), each
        return self._queue(each, known, sequences, counts, list(sequences))

    def score(self, sequence: Sequence, out: Array) -> None:
        """Run as many more of its tokens as `out` has rows, and put their logits there."""
        workspace, self._stepping = self.workspace, None
        each = Pass(workspace, self._shape([sequence], [len(out)], prompt=True, samples=False))
        each.feed([sequence], [len(out)])
        x, rows = each.hidden()[: len(out)], len(workspace.logits)
        for start in range(0, len(out), rows):
            some = x[start : start + rows]
            workspace.model.logits(some, workspace.logits[: len(some)]).numpy(out[start : start + rows])
        sequence.cached += len(out)

    def forget(self) -> None:
        """The next step takes its inputs from the host."""
        self._stepping = None

    def _queue(
        self, each: Pass, record: bool, sequences: list[Sequence], counts: list[int], sampled: list[Sequence | None]
    ) -> Flight:
        self._turn = 0 if each.shape.prompt else 1 - self._turn
        host, tensor = self._landings[self._turn]
        each.run(tensor, record)
        results = np.ndarray(each.shape.results, np.int32, host)
        if self._copied:
            tensor.buffer.read(out=results, wait=False)
        for sequence, count in zip(sequences, counts, strict=True):
            sequence.cached += count
        return Flight(sampled, results, self.device.event())

    def _shape(self, sequences: list[Sequence], counts: list[int], *, prompt: bool, samples: bool) -> PassShape:
        tokens, rows = sum(counts), len(sequences)
        if self.asynchronous:
            rows = min(_round_up(rows, 8), self.plan.max_sequences)
            tokens = _round_up(tokens, PAGE) if prompt else rows
        longest = pages_for(max(sequence.cached + count for sequence, count in zip(sequences, counts, strict=True)))
        pages = next(8 << shift for shift in itertools.count(0, 2) if 8 << shift >= longest)
        alternatives = min(max(s.options.logprobs for s in sequences), self.workspace.logits.shape[1])
        return PassShape(tokens, rows, min(pages, pages_for(self.plan.context)), alternatives, prompt, samples)

    def _pass(self, shape: PassShape) -> tuple[Pass, bool]:
        """A pass of this shape, and whether it has run before. Only then is it worth recording."""
        room = recorded_tokens(self.plan.pass_tokens, self.plan.max_sequences)
        if shape.prompt and shape.tokens > min(room, _LARGEST_RECORDED):
            return Pass(self.workspace, shape), False
        known = self._kept.pop(shape, None)
        while len(self._kept) >= _MAX_KEPT or sum(kept.tokens for kept in self._kept) + shape.tokens > room:
            del self._kept[next(iter(self._kept))]
        self._kept[shape] = known or Pass(self.workspace, shape)
        return self._kept[shape], known is not None


def _round_up(count: int, step: int) -> int:
    """To a power of two, or from `step` on to a multiple of that."""
    return 1 << (count - 1).bit_length() if count < step else -(-count // step) * step
