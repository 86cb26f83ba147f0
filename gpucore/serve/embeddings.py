"""/v1/embeddings. Requests of like size that arrive while the model is busy run together as its next call."""

import asyncio
import base64
import bisect
import threading
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import NamedTuple

from gpucore.core.errors import FeatureNotSupported, InferenceFailed, InvalidArgument
from gpucore.embedding import Embedder, Embeddings
from gpucore.serve.bodies import EmbeddingBody
from gpucore.serve.exchange import Exchange
from gpucore.serve.metrics import Metrics
from gpucore.serve.responses import Failure, Json
from gpucore.serve.service import CHARACTERS_A_TOKEN, Service
from gpucore.serve.settings import Settings

_FULL_BATCH = 2048  # texts; no more requests join a call that has so many
# Requests of up to so many texts, and those of more, each have a queue and a thread. The model gives the threads turns,
# so no request waits for the whole of a far larger one.
_LANES = (1, 8, 64, 512)


class _Job(NamedTuple):
    texts: list[str]
    result: asyncio.Future[Embeddings]  # cancelled if the client leaves


class EmbeddingService(Service[Embedder, _Job]):
    def __init__(self, model: Embedder, settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, settings, metrics)
        self._lanes: list[SimpleQueue[_Job | None]] = [self.inbox, *(SimpleQueue() for _ in _LANES)]

    def warm(self) -> None:
        """Loading has run single texts. A batch may take other kernels."""
        self.model.embed(["warm " * 40] * (4 if self.model.device.info.kind == "cpu" else 512))

    async def answer(self, data: bytes, exchange: Exchange) -> None:
        body, model = EmbeddingBody.parse(data, self.settings.max_inputs), self.model
        self.check_name(body)
        if body.dimensions not in (None, model.dimensions):
            only = f"{self.name} gives {model.dimensions} dimensions, not {body.dimensions}"
            raise Failure(400, FeatureNotSupported(only), "dimensions")
        texts = [body.input] if isinstance(body.input, str) else body.input
        longest = CHARACTERS_A_TOKEN * model.max_tokens
        truncate = self.settings.truncate if body.truncate is None else body.truncate
        if not truncate:
            self._refuse_long([len(text) > longest for text in texts], f"{longest:,} characters")
        job = _Job([text[:longest] for text in texts], asyncio.Future())
        self._lanes[bisect.bisect_left(_LANES, len(texts))].put(job)
        result = await job.result
        if not truncate:
            self._refuse_long(result.truncated.tolist(), f"{model.max_tokens} tokens")

        tokens, vectors = sum(result.tokens.tolist()), result.vectors
        self.metrics.tokens("embedded").inc(tokens)
        packed = body.encoding_format == "base64"
        rows = [base64.b64encode(row.data).decode() for row in vectors.astype("<f4")] if packed else vectors
        listed = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        await exchange.respond(Json({"object": "list", "model": self.name, "data": listed, "usage": usage}))

    def _refuse_long(self, over: list[bool], limit: str) -> None:
        if any(over):
            cause = f"text {over.index(True)} is over the {limit} that {self.name} reads"
            fix = 'split it, or have it cut with "truncate": true or the server\'s --truncate'
            raise Failure(400, InvalidArgument(f"{cause}; {fix}"), "input")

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
            if jobs and (lane.empty() or sum(len(job.texts) for job in jobs) >= _FULL_BATCH):
                self._run(jobs)
                jobs = []

    def _run(self, jobs: list[_Job]) -> None:
        def stop_if_abandoned(_: int) -> None:
            if all(job.result.cancelled() for job in jobs):
                raise CancelledError

        def deliver(outcome: Embeddings | Exception) -> None:
            jobs[0].result.get_loop().call_soon_threadsafe(_scatter, jobs, outcome)

        try:
            deliver(self.model.embed([text for job in jobs for text in job.texts], progress=stop_if_abandoned))
        except Exception as error:
            if len(jobs) > 1 and isinstance(error, InferenceFailed):
                for job in jobs:
                    self._run([job])  # one client's text must not fail another's
            else:
                deliver(error)


def _scatter(jobs: list[_Job], whole: Embeddings | Exception) -> None:
    done = 0
    for texts, result in jobs:
        rows = slice(done, done + len(texts))
        done = rows.stop
        if result.cancelled():
            continue
        if isinstance(whole, Exception):
            result.set_exception(whole)
        else:
            result.set_result(Embeddings(whole.vectors[rows], whole.tokens[rows], whole.truncated[rows]))
