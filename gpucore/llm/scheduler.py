"""Continuous batching: which sequences run in the next pass. One thread at a time calls it."""

import collections

import numpy as np

from gpucore.core.errors import InferenceFailed
from gpucore.llm.pages import Pages
from gpucore.llm.request import Sequence
from gpucore.llm.runner import Flight, Runner
from gpucore.ops import PAGE

_SEEDED_PASS = 512  # tokens, on a GPU; a CPU is as fast on one page at a time


class Scheduler:
    """Sequences join and leave between passes, and passes over prompts take turns with steps of the rest.

    While the batch stays the same, each step is queued before the one ahead of it is awaited. When the cache runs
    out, the youngest sequence gives up its pages, and waits to start again from the tokens it has.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.plan = runner, runner.plan
        self.waiting: collections.deque[Sequence] = collections.deque()  # any thread may append
        self.running: list[Sequence] = []
        self.restart()

    def restart(self) -> None:
        """Trust nothing that a pass cut short may have left. Running sequences start again."""
        grain = min(_SEEDED_PASS, self.plan.pass_tokens) if self.runner.asynchronous else PAGE
        self._pages = Pages(self.plan.cache_tokens // PAGE, grain)
        self._flight: Flight | None = None
        self._steps_turn = False
        self.runner.forget()
        for sequence in (*self.running, *self.waiting.copy()):
            sequence.pages, sequence.cached, sequence.sound = [], 0, 0
        self.waiting.extendleft([sequence for sequence in self.running[::-1] if sequence not in self.waiting.copy()])
        self.running = []

    def advance(self) -> None:
        """Queue a pass, or land one, or both."""
        self._retire()
        if self.waiting:
            self._admit()
        flight, self._flight = self._flight, None
        if flight is None:
            self._flight = self._launch()
            return
        if self.runner.asynchronous and self._can_step_early():
            self._flight = self.runner.step(self.running)
        self._land(flight)

    def _retire(self) -> None:
        if finished := [sequence for sequence in self.running if sequence.finish_reason]:
            self.running = [sequence for sequence in self.running if sequence not in finished]
            for sequence in finished:
                self._pages.release(sequence)  # a pass in flight may still write there, but later ones come after it

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.plan.max_sequences:
            sequence = self.waiting[0]
            if not sequence.finish_reason:
                if not self._pages.admit(sequence, spare=len(self.running)):
                    return
                self.running.append(sequence)
            self.waiting.popleft()

    def _launch(self) -> Flight | None:
        prompts = [s for s in self.running if s.pending > 1 or s.logits is not None]
        steps = [s for s in self.running if s not in prompts]
        self._steps_turn = bool(prompts) and not (steps and self._steps_turn)
        if not self._steps_turn:
            return self._step(steps)
        if prompts[0].logits is None:
            return self._prompt(prompts)
        self._score(prompts[0])
        return None

    def _prompt(self, prompts: list[Sequence]) -> Flight:
        if prompts[0].options.seed is not None:
            chosen = {prompts[0]: min(prompts[0].pending, self._pages.grain)}
        else:
            chosen, room = {}, self.plan.pass_tokens
            for sequence in prompts:
                if room and sequence.options.seed is None and sequence.logits is None:
                    chosen[sequence] = min(sequence.pending, room)
                    room -= chosen[sequence]
        for sequence, count in chosen.items():
            if count >= sequence.pending - 1:  # a step takes a single token that is left
                self._pages.note_last_pass(sequence)
        return self.runner.prompt(list(chosen), list(chosen.values()))

    def _step(self, steps: list[Sequence]) -> Flight | None:
        while not self._grow(steps):
            youngest = self.running[-1]
            self.waiting.appendleft(youngest)
            self._pages.release(self.running.pop())
            self.runner.forget()
            steps = [sequence for sequence in steps if sequence is not youngest]
        return self.runner.step(steps) if steps else None

    def _can_step_early(self) -> bool:
        running = self.running
        return self.runner.can_go_on(running) and all(s.cached + 1 < s.end for s in running) and self._grow(running)

    def _grow(self, sequences: list[Sequence]) -> bool:
        return all(self._pages.grow(sequence, sequence.cached + 1) for sequence in sequences)

    def _score(self, sequence: Sequence) -> None:
        assert sequence.logits is not None
        rows = sequence.logits[sequence.cached :][: self.plan.pass_tokens]
        self.runner.score(sequence, rows)
        if not np.isfinite(rows).all():
            _fail(sequence)
        elif not sequence.pending:
            sequence.finish("length")

    def _land(self, flight: Flight) -> None:
        published = False
        for sequence, ids, logprobs in zip(flight.sampled, *flight.land(), strict=False):
            if sequence is None or sequence.finish_reason:
                continue
            if ids[0] < 0:
                _fail(sequence)
                continue
            sequence.accept(ids, logprobs)
            if len(sequence.tokens) == 1:
                self._pages.publish(sequence)
                published = True
        for sequence in self.running if published else ():
            if sequence.pending > PAGE:
                self._pages.catch_up(sequence)


def _fail(sequence: Sequence) -> None:
    cause = f"the model's logits are not finite within {len(sequence.ids)} tokens; its weights may be damaged"
    sequence.finish("error", InferenceFailed(cause))
