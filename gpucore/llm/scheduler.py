"""Continuous batching: what the device does next. One thread at a time calls it."""

import time

from gpucore.core.device import Device
from gpucore.core.tensor import Tensor
from gpucore.llm.admission import Admission
from gpucore.llm.pages import Pages, Scripts
from gpucore.llm.prefill import Prefills
from gpucore.llm.queue import Queue
from gpucore.llm.request import Sequence
from gpucore.llm.runner import QueuedPass, Runner, Step
from gpucore.llm.speculation import Speculator
from gpucore.models.loading import tensors_in
from gpucore.ops import PAGE

_DECODE_SHARE = 0.1  # of a piece's time, for which other callers' steps go on after it


class Scheduler:
    """Sequences join and leave between steps, and pieces of prefill take turns with steps of the rest.

    While the batch stays the same, each step is queued before the one ahead of it is awaited.
    """

    def __init__(self, runner: Runner, draft: Runner | None = None) -> None:
        self.runner, self.draft, self.plan = runner, draft, runner.plan
        self.queue = Queue()
        self._scripts = Scripts()
        self._in_flight: Step | None = None
        self._cut_short: bool = False  # true while it works, and so afterwards if that was interrupted
        self._start()

    @property
    def running(self) -> list[Sequence]:
        return self._admission.running

    @property
    def devices(self) -> tuple[Device, ...]:
        """The fastest first."""
        return tuple(dict.fromkeys([*(self.draft.devices if self.draft else ()), *reversed(self.runner.devices)]))

    @property
    def tensors(self) -> list[Tensor]:
        """The weights and caches."""
        return tensors_in([runner.workspace for runner in (self.runner, self.draft) if runner])

    def advance(self) -> None:
        """Await the step in flight, with the next queued behind it if possible. With none, prefill or start one."""
        if self._cut_short:
            self._restart()
        self._cut_short = True
        step, self._in_flight = self._in_flight, None
        if step is None:
            self._launch()
        else:
            queued = step()
            if self._can_step_early():
                self._in_flight = self.runner.step(self.running)
            self._take_tokens(queued)
        self._cut_short = False

    def fail(self, error: Exception) -> None:
        """End the sequences of the batch."""
        for sequence in self.running:
            sequence.finish("error", error)
            self.queue.note(sequence)
        self._restart()

    def _start(self) -> None:
        self._pages = Pages(self.plan, self.runner.seeded_tokens, self._scripts)
        self._prefills = Prefills(self.runner, self.queue, self._pages)
        self._speculator = Speculator(self.runner, self._pages, self.draft)
        self._admission = Admission(self.queue, self._pages, self.plan.max_sequences, self.runner.forget)
        self._steps_turn = False  # a decode step goes before the next piece of prefill
        self._steps_until = 0.0  # and so do all until this time

    def _restart(self) -> None:
        """Trust nothing that an error, an interrupt or a fork may have left half done."""
        self.runner.forget()
        for sequence in self._admission.resident:
            sequence.recover()
            self.queue.note(sequence)
        self._start()
        self._in_flight, self._cut_short = None, False

    def _launch(self) -> None:
        if self.queue.changed or not self.running:
            self._admission.choose()
        for sequence in self.running if len(self.running) > 1 else ():
            sequence.script = None  # only one that runs alone repeats its text
        self._admission.make_room()
        while not self._prefills.keep_only(self.running):
            self._admission.make_room()
        prompts = [sequence for sequence in self.running if sequence.prefilling]
        steps = [sequence for sequence in self.running if not sequence.prefilling]
        if prompts and not (steps and (self._steps_turn or time.perf_counter() < self._steps_until)):
            self._prefill(prompts)
            return
        self._steps_turn = False
        if not steps or not self._speculator.draft(steps):
            return
        if any(sequence.draft for sequence in steps):
            self._take_tokens(self.runner.verify(steps))
        elif self.runner.asynchronous:
            self._in_flight = self.runner.step(steps)
        else:
            self._take_tokens(self.runner.step(steps)())

    def _prefill(self, prompts: list[Sequence]) -> None:
        started = time.perf_counter()
        first, queued = self._prefills.run_piece(prompts, self.plan.pass_tokens)
        # Pieces are cut by the clock. One caller's steps ignore them, so that its batches, and its texts, repeat.
        callers = {sequence.caller for sequence in self.running}
        self._steps_turn = len(callers) > 1 or queued is not None
        if first.caller is not None and callers - {first.caller, None}:
            self._steps_until = started + (1 + _DECODE_SHARE) * (time.perf_counter() - started)
        if queued:
            self._take_tokens(queued)
        if first.finish_reason:  # as one may that only wants scores
            self.queue.note(first)

    def _can_step_early(self) -> bool:
        running = self.running
        if self.queue.changed or not self.runner.can_go_on(running) or self._speculator.expects(running):
            return False
        return all(sequence.cached + 1 < sequence.end for sequence in running) and self._admission.grow()

    def _take_tokens(self, queued: QueuedPass) -> None:
        """A first token puts its prompt's pages in the prefix cache, from which other prompts may then skip ahead."""
        published, rejected = False, None
        for sequence, ids, logprobs in zip(queued.sampled, *queued.wait(), strict=False):
            if sequence is None or sequence is rejected:
                continue
            if ids[0] < 0:
                sequence.fail_as_not_finite()
            if sequence.finish_reason:
                self.queue.note(sequence)
                continue
            if not sequence.tokens and self.running == [sequence]:
                self._scripts.remember(sequence)
            sequence.accept(ids, logprobs)
            rejected = None if sequence.confirms(ids[0]) else sequence
            if len(sequence.tokens) == 1:
                self._pages.publish(sequence)
                sequence.script, published = None, True
            if sequence.finish_reason or sequence.paused:
                self.queue.note(sequence)
        for sequence in self.running if published else ():
            if sequence.pending > PAGE:
                self._pages.catch_up(sequence)
