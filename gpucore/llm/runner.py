"""Queues passes on the devices, in few enough shapes that recorded graphs serve nearly all of them."""

import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from gpucore.core.device import pool_of
from gpucore.core.dtypes import Array
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor
from gpucore.llm.history import History, PassShape
from gpucore.llm.options import MAX_ALTERNATIVES
from gpucore.llm.passes import Pass, Workspace
from gpucore.llm.plan import MemoryPlan, Part, pages_for
from gpucore.llm.request import Sequence
from gpucore.llm.sampling import feed_seen, take_scores
from gpucore.models.model import Model
from gpucore.ops import PAGE

_LARGEST_RECORDED = 1024  # tokens; the host queues a longer pass faster than the device runs it
_MAX_KEPT = 32
_SEEDED_PASS = 512  # tokens, on a GPU; a CPU is as fast on one page at a time
PIECE_SECONDS = 0.1  # the longest that other work should wait for a pass over prompts
_LONGEST_WHOLE = 1.5  # pieces; a recording cannot pause, but saves a twentieth of so short a pass on a CPU


class QueuedPass(NamedTuple):
    """A pass that has been queued."""

    sampled: list[Sequence | None]  # by row; None where a prompt goes on
    results: Array
    done: Event

    def wait(self) -> tuple[list[list[int]], list[list[float]]]:
        """Wait for its ids and log-probabilities."""
        self.done.synchronize()
        return self.results[0].tolist(), self.results[1].view(np.float32).tolist()


Step: TypeAlias = Callable[[], QueuedPass]  # queues what is left of it, once the host has taken all earlier tokens


class Runner:
    def __init__(self, model: Model, plan: MemoryPlan, parts: list[Part]) -> None:
        hosts = [part.host for part in parts if part.host]
        self.plan, self.devices = plan, list(dict.fromkeys([*hosts, *(part.device for part in parts)]))  # slowest first
        self.device = device = self.devices[-1]  # which has the head, and samples
        # With no layers on a CPU, the host can queue a step before the one ahead has ended.
        self.asynchronous = all(part.device.info.kind != "cpu" for part in parts)
        self._padded = self.asynchronous and not hosts  # a CPU pays for each token
        seeded = plan.pass_tokens if hosts else _SEEDED_PASS  # offloaded weights cross the bus for each pass
        self.seeded_tokens = min(seeded, plan.pass_tokens) if self.asynchronous else PAGE
        self.workspace = Workspace.allocate(model, plan, parts)
        # Results go to two places by turns, so that the host can read one while the device fills the other.
        size = 2 * plan.logit_rows * (1 + MAX_ALTERNATIVES)
        mapped = [buffer for _ in range(2) if (buffer := device.mapped(size, np.int32))]
        staged = device.empty(size, np.int32, "sampled tokens")
        self._result_buffers = mapped or [(device.pinned(size, np.int32), staged) for _ in range(2)]
        self._copied, self._turn = not mapped, 0
        self._promises = [
            pool_of(on).promise(part.scratch) for on in self.devices for part in plan.parts if part.device == on.id
        ]
        self._moved = False  # whether the last step read or wrote a slot other than its sequences' own
        self._kept: dict[PassShape, Pass] = {}  # least recently used first
        self._stepping: tuple[list[Sequence], Pass] | None = None  # what the device is ready to go on with

    # These three do a piece of their work at a time, and yield None after each but the last.

    def prompt(self, sequences: list[Sequence], counts: list[int]) -> Iterator[QueuedPass | None]:
        """Run the next `counts` tokens of each sequence. Those that reach their end sample."""
        return self._in_pieces(self._shape(sequences, counts, prompt=True), sequences, counts)

    def repeat(self, sequence: Sequence, script: History) -> Iterator[QueuedPass | None]:
        """Run its next tokens in a pass of the shape that they once had."""
        (_, shape), *later = script.within(sequence.cached, len(sequence.ids))
        alike = later[0].start - sequence.cached if later else sequence.pending
        return self._in_pieces(shape, [sequence], [min(alike, shape.tokens if shape.prompt else 1)])

    def score(self, sequence: Sequence, count: int) -> Iterator[QueuedPass | None]:
        """Run so many more of its tokens, and give it their logits."""
        rows = len(self.workspace.logits)
        each = Pass(self.workspace, shape := self._shape([sequence], [count], prompt=True))
        each.feed([sequence], [count])
        _note_shape([sequence], shape)
        yield from self._layers_in_pieces(each)
        for start in range(0, count, rows):
            yield None
            logits = each.queue_logits(slice(start, min(start + rows, count)))
            if not take_scores(sequence, logits, sequence.cached + start):
                sequence.fail_as_not_finite()
        sequence.cached += count
        if not sequence.pending or (sequence.end == len(sequence.ids) and not sequence.to_score):
            sequence.finish("length")
        yield QueuedPass([], np.zeros((2, 0), np.int32), self.device.event())

    def can_go_on(self, sequences: list[Sequence]) -> bool:
        """Whether a step for them needs nothing that the one before has yet to tell the host."""
        if not self._stepping or self._stepping[0] != sequences:
            return False
        return max(sequence.cached for sequence in sequences) < self._stepping[1].shape.pages * PAGE

    def step(self, sequences: list[Sequence]) -> Step:
        """Queue one token of each sequence."""
        counts = [1] * len(sequences)
        moved = any(sequence.snapshots or not sequence.cached for sequence in sequences)  # a first token reads zeros
        if self._stepping and self.can_go_on(sequences):
            each, known = self._stepping[1], True
            if moved or self._moved or any(sequence.cached % PAGE == 0 for sequence in sequences):
                each.feed_places(sequences, counts)
            each.feed_back()
        else:
            shape = self._with_head(self._shape(sequences, counts, prompt=False), sequences)
            each, known = self._fed(shape, sequences, counts, list(sequences))
            self._stepping = list(sequences), each
        self._moved = moved
        return self._queue(each, known, sequences, counts, list(sequences))

    def verify(self, sequences: list[Sequence]) -> QueuedPass:
        """Queue one token of each sequence and then its draft, and sample after each. The drafts are not cached yet."""
        counts = [1 + len(sequence.draft) for sequence in sequences]
        shape = self._shape(sequences, counts, prompt=True)
        tokens = _round_up(sum(counts), 8) if self._padded else sum(counts)
        shape = self._with_head(shape._replace(tokens=tokens, verifies=True), sequences)
        sampled: list[Sequence | None] = [s for s, count in zip(sequences, counts, strict=True) for _ in range(count)]
        each, known = self._fed(shape, sequences, counts, sampled)
        for sequence in sequences:
            sequence.drafted += len(sequence.draft)
        return self._queue(each, known, sequences, [1] * len(sequences), sampled)()

    def propose(self, sequences: list[Sequence], count: int, *, mtp: bool = False) -> list[list[int]]:
        """Each one's tokens from so many steps, which leave it where it was. Bad logits end them early.

        They run on one device: they are those of a draft model, or of the MTP layer.
        """
        ones, sampled = [1] * len(sequences), list[Sequence | None](sequences)
        shape = self._shape(sequences, [count] * len(sequences), prompt=False)._replace(samples=True, mtp=mtp)
        each, known = self._fed(shape, sequences, ones, sampled)
        steps, ahead = [], self._queue(each, known, sequences, ones, sampled)()
        for _ in range(count - 1):
            if self.plan.state_slots:
                each.feed_places(sequences, ones)
            queued, ahead = ahead, self._queue(each, True, sequences, ones, sampled)()
            steps.append(queued.wait()[0])
        steps.append(ahead.wait()[0])
        for sequence in sequences:
            sequence.cached -= count
        drafts = ([step[row][0] for step in steps] for row in range(len(sequences)))
        return [list(itertools.takewhile(lambda token: token >= 0, draft)) for draft in drafts]

    def forget(self) -> None:
        """The next step takes its inputs from the host."""
        self._stepping = None

    def _fed(
        self, shape: PassShape, sequences: list[Sequence], counts: list[int], sampled: list[Sequence | None]
    ) -> tuple[Pass, bool]:
        """A pass with its inputs queued, and whether its shape has come before, which makes it worth recording."""
        self._stepping, known = None, shape in self._kept
        each = self._keep(self._kept.get(shape) or Pass(self.workspace, shape))
        each.feed(sequences, counts)
        feed_seen(self.workspace.seen, sampled)
        if not shape.mtp:
            _note_shape(sequences, shape)
        return each, known

    def _in_pieces(self, shape: PassShape, sequences: list[Sequence], counts: list[int]) -> Iterator[QueuedPass | None]:
        """A pass that was quick last time is replayed whole. Any other pauses between layers, which changes no bit."""
        sampled = [s if count == s.pending else None for s, count in zip(sequences, counts, strict=True)]
        if any(sampled) or not shape.prompt:
            shape = self._with_head(shape, sequences)
        known = self._kept.get(shape)
        whole = not shape.prompt or bool(known and known.seconds <= _LONGEST_WHOLE * PIECE_SECONDS)
        each = known if known and whole else Pass(self.workspace, shape)
        each.feed(sequences, counts)
        seconds = 0.0 if whole else (yield from self._layers_in_pieces(each))
        started, self._stepping = time.perf_counter(), None
        feed_seen(self.workspace.seen, sampled)
        _note_shape(sequences, shape)
        if not shape.prompt or shape.tokens <= _LARGEST_RECORDED:
            self._keep(each)
        recording = each is known and not each.recordings
        result = self._queue(each, each is known, sequences, counts, sampled)()
        result.done.synchronize()
        if not recording:
            each.seconds = seconds + time.perf_counter() - started
        yield result

    def _layers_in_pieces(self, each: Pass) -> Generator[None, None, float]:
        """Queue a pass's layers, with a pause before any that would overrun the piece. Returns the time taken."""
        seconds, left = 0.0, len(self.workspace.model.layers)
        while True:
            started, queued, ahead = time.perf_counter(), 0, None
            while left:
                each.queue_layers(1)
                left, queued = left - 1, queued + 1
                if self.asynchronous:  # the device has this layer to run while the host waits for the one ahead
                    ahead, awaited = each.device.event(), ahead
                    if awaited:
                        awaited.synchronize()
                done = queued - self.asynchronous
                if done and (time.perf_counter() - started) / done * (queued + 1) > PIECE_SECONDS:
                    break
            if not left:
                return seconds + time.perf_counter() - started
            if ahead:
                ahead.synchronize()
            seconds += time.perf_counter() - started
            yield None

    def _queue(
        self, each: Pass, record: bool, sequences: list[Sequence], counts: list[int], sampled: list[Sequence | None]
    ) -> Step:
        self._turn = 0 if each.shape.prompt else 1 - self._turn
        host, tensor = self._result_buffers[self._turn]
        recordings = each.recordings
        each.run(tensor, record)
        if each.recordings > recordings:
            self._evict()
        for sequence, count in zip(sequences, counts, strict=True):
            sequence.cached += count
        finish = functools.partial(self._finish, each, sampled, host, tensor)  # a traceback would keep a closure
        if each.shape.steered:  # the host makes the masks while the device runs the layers
            return finish
        queued = finish()
        return lambda: queued

    def _finish(self, each: Pass, sampled: list[Sequence | None], host: Array, tensor: Tensor) -> QueuedPass:
        if each.shape.steered:
            each.sample_steered(tensor, sampled)
        results = np.ndarray(each.shape.results, np.int32, host)
        if self._copied:
            tensor.buffer.read(out=results, wait=False)
        return QueuedPass(sampled, results, self.device.event())

    def _shape(self, sequences: list[Sequence], counts: list[int], *, prompt: bool) -> PassShape:
        rows = len(sequences)
        tokens = sum(counts) if prompt else rows
        if self._padded:
            rows = min(_round_up(rows, 8), self.plan.max_sequences)
            tokens = _round_up(tokens, PAGE) if prompt else rows
        longest = pages_for(max(sequence.cached + count for sequence, count in zip(sequences, counts, strict=True)))
        pages = next(8 << shift for shift in itertools.count(0, 2) if 8 << shift >= longest)
        return PassShape(tokens, rows, min(pages, pages_for(self.plan.context)), prompt)

    def _with_head(self, shape: PassShape, sequences: list[Sequence]) -> PassShape:
        alternatives = min(max(s.options.logprobs for s in sequences), self.workspace.logits.shape[1])
        return shape._replace(alternatives=alternatives, samples=True, steered=any(s.guide for s in sequences))

    def _keep(self, each: Pass) -> Pass:
        self._kept.pop(each.shape, None)
        self._kept[each.shape] = each
        self._evict()
        return each

    def _evict(self) -> None:
        """Drop the least recently used passes until the rest keep no more scratch than was planned for them."""
        while len(self._kept) > _MAX_KEPT or sum(kept.nbytes for kept in self._kept.values()) > self.plan.recorded:
            del self._kept[next(iter(self._kept))]


def _note_shape(sequences: list[Sequence], shape: PassShape) -> None:
    layers = shape.layers
    for sequence in sequences:
        sequence.history.add(sequence.cached, layers)


def _round_up(count: int, step: int) -> int:
    """To a power of two, or from `step` on to a multiple of that."""
    return 1 << (count - 1).bit_length() if count < step else -(-count // step) * step
