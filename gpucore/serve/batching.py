"""Serving an encoder. Requests of like size that arrive while the model is busy run together as its next call."""

import asyncio
import bisect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from gpucore.core.dtypes import Array
from gpucore.core.errors import InferenceFailed
from gpucore.embedding import Embedder, Reranker
from gpucore.serve.fields import invalid
from gpucore.serve.metrics import Metrics
from gpucore.serve.service import CHARACTERS_A_TOKEN, Service
from gpucore.serve.settings import Settings

Encoder = TypeVar("Encoder", bound=Embedder | Reranker)
Input = TypeVar("Input")

_FULL_BATCH = 2048  # inputs; no more requests join a call that has so many
# Requests of up to so many inputs, and those of more, each have a queue and a thread. The model gives the threads
# turns, so no request waits for the whole of a far larger one.
_LANES = (1, 8, 64, 512)


class Rows(NamedTuple):
    """A row for each input."""

    values: Array
    tokens: Array
    truncated: Array


class _Job(NamedTuple):
    inputs: list[Any]
    result: asyncio.Future[Rows]  # cancelled if the client leaves


class BatchingService(Service[Encoder, _Job], Generic[Encoder, Input]):
    def __init__(self, model: Encoder, aliases: Sequence[str], settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, aliases, settings, metrics)
        self._lanes: list[SimpleQueue[_Job | None]] = [self.inbox, *(SimpleQueue() for _ in _LANES)]
        self.warm_batch = 4 if model.device.info.kind == "cpu" else 512

    def compute(self, inputs: list[Input], progress: Callable[[int], None]) -> Rows:
        raise NotImplementedError

    def submit(self, inputs: list[Input]) -> asyncio.Future[Rows]:
        job = _Job(inputs, asyncio.Future())
        self._lanes[bisect.bisect_left(_LANES, len(inputs))].put(job)
        return job.result

    def bounded(self, texts: list[str], truncate: bool | None, field: str, noun: str) -> list[str]:
        """The texts, with none so long that tokenising it would be wasted."""
        longest = CHARACTERS_A_TOKEN * self.model.max_tokens
        if max(map(len, texts)) <= longest:
            return texts
        self._refuse_long([len(text) > longest for text in texts], truncate, field, noun, f"{longest:,} characters")
        return [text[:longest] for text in texts]

    def check_uncut(self, rows: Rows, truncate: bool | None, field: str, noun: str) -> None:
        if any(over := rows.truncated.tolist()):
            self._refuse_long(over, truncate, field, noun, f"{self.model.max_tokens} tokens")

    def count(self, rows: Rows, kind: str) -> dict[str, int]:
        """Add their tokens to the metrics, and give a reply's usage."""
        tokens = sum(rows.tokens.tolist())
        self.metrics.tokens(kind).inc(tokens)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    def _refuse_long(self, over: list[bool], truncate: bool | None, field: str, noun: str, limit: str) -> None:
        if not (self.settings.truncate if truncate is None else truncate):
            cause = f"{noun} {over.index(True)} is over the {limit} that {self.name} reads"
            fix = 'split it, or have it cut with "truncate": true or the server\'s --truncate'
            raise invalid(field, f"{cause}; {fix}")

    def work(self) -> None:
        others, name = self._lanes[1:], threading.current_thread().name
        threads = [threading.Thread(target=self._serve, args=(lane,), name=name, daemon=True) for lane in others]
        for thread in threads:
            thread.start()
        self._serve(self.inbox)
        for lane in others:
            lane.put(None)
        for thread in threads:
            thread.join()

    def _serve(self, lane: SimpleQueue[_Job | None]) -> None:
        jobs: list[_Job] = []
        while job := lane.get():
            if not job.result.cancelled():
                jobs.append(job)
            if jobs and (lane.empty() or sum(len(job.inputs) for job in jobs) >= _FULL_BATCH):
                self._run(jobs)
                jobs = []

    def _run(self, jobs: list[_Job]) -> None:
        def stop_if_abandoned(_: int) -> None:
            if all(job.result.cancelled() for job in jobs):
                raise CancelledError

        def deliver(outcome: Rows | Exception) -> None:
            jobs[0].result.get_loop().call_soon_threadsafe(_scatter, jobs, outcome)

        try:
            deliver(self.compute([each for job in jobs for each in job.inputs], stop_if_abandoned))
        except Exception as error:
            if len(jobs) > 1 and isinstance(error, InferenceFailed):
                for job in jobs:
                    self._run([job])  # one client's text must not fail another's
            else:
                deliver(error)


def _scatter(jobs: list[_Job], whole: Rows | Exception) -> None:
    done = 0
    for inputs, result in jobs:
        rows = slice(done, done + len(inputs))
        done = rows.stop
        if result.cancelled():
            continue
        if isinstance(whole, Exception):
            result.set_exception(whole)
        else:
            result.set_result(Rows(whole.values[rows], whole.tokens[rows], whole.truncated[rows]))
