"""One pass of the model over some sequences: its inputs on the device, its work, and the graph that repeats it."""

import itertools
import math
from collections.abc import Iterable

import attrs
import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.graph import Graph
from gpucore.core.tensor import Tensor
from gpucore.llm.history import PassShape
from gpucore.llm.request import Sequence
from gpucore.models.model import Model
from gpucore.models.state import Paged
from gpucore.ops import Batch, KVCache, Sampler, Weight
from gpucore.ops.transformer.prepare import PLAIN
from gpucore.ops.transformer.sample import OPTIONS

_COLDEST = 1e-20  # below this a temperature is 0, so that no score overflows


@attrs.frozen
class Workspace:
    """What all passes share."""

    model: Model
    caches: tuple[KVCache, ...]
    windowed: tuple[bool, ...]  # for each layer, whether its cache is the one for sliding windows
    logits: Tensor  # [most sequences, vocabulary]
    seen: Tensor  # the sampler's, for as many


class Pass:
    """A step feeds itself: the sampler's tokens and positions are the next one's inputs."""

    def __init__(self, workspace: Workspace, shape: PassShape) -> None:
        self.workspace, self.shape = workspace, shape
        self.seconds = math.inf  # that its last run took, for a pass over prompts
        self.nbytes = 0  # of scratch that its recordings keep
        self._hidden: Tensor | None = None  # after the layers that have been queued so far
        self._layers_done = 0
        self._graphs: dict[Tensor, Graph] = {}  # by where they put their results
        device, count = workspace.logits.device, shape.sequences
        fields: dict[str, tuple[tuple[int, ...], DType]] = {
            "tables": ((1 + any(workspace.windowed), count, shape.pages), dtypes.int32),
            "tokens": ((count,), dtypes.int32),
            "positions": ((count,), dtypes.int32),
            "seeds": ((count,), dtypes.uint32),
            "options": ((count, len(OPTIONS)), dtypes.float32),
        }
        if shape.prompt:
            sizes = {"ids": shape.tokens, "places": shape.tokens, "starts": count + 1, "last_rows": count}
            fields |= {name: ((size,), dtypes.int32) for name, size in sizes.items()}
        # The inputs share a buffer, so that they go up in one copy.
        *offsets, nbytes = itertools.accumulate((-(-math.prod(s) // 4) * 16 for s, _ in fields.values()), initial=0)
        self._buffer = device.allocate(nbytes, "pass inputs")
        self._inputs = {
            name: Tensor(self._buffer, *field, offset)
            for (name, field), offset in zip(fields.items(), offsets, strict=True)
        }

    @property
    def recordings(self) -> int:
        return len(self._graphs)

    def feed(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Queue the inputs for the next `counts` tokens of each sequence. What is left over is padding."""
        packed = np.zeros(self._buffer.nbytes, np.uint8)
        host = {name: np.ndarray(t.shape, t.dtype.storage, packed, t.offset) for name, t in self._inputs.items()}
        host["tables"][:], host["positions"][:] = self._tables(sequences), -1
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            if count == sequence.pending or not self.shape.prompt:
                last = sequence.cached + count - 1
                host["tokens"][row], host["positions"][row] = sequence.ids[last], last
                host["seeds"][row], host["options"][row] = sequence.seed, _sampling_options(sequence)
        if self.shape.prompt:
            starts = np.cumsum([0, *counts])
            host["places"][:], host["starts"][:] = -1, starts[-1]
            host["starts"][: len(starts)], host["last_rows"][: len(counts)] = starts, starts[1:] - 1
            for sequence, start, count in zip(sequences, starts, counts, strict=False):
                host["ids"][start : start + count] = sequence.ids[sequence.cached : sequence.cached + count]
                host["places"][start : start + count] = np.arange(sequence.cached, sequence.cached + count)
        self._buffer.write(packed, wait=False)

    def feed_seen(self, sampled: Iterable[Sequence | None]) -> None:
        """Queue the ids that each row penalises. All passes share this memory, so no other may run in between."""
        seen = self.workspace.seen
        for row, sequence in enumerate(sampled):
            if sequence and sequence.options.repetition_penalty != 1:
                seen[row].write(_as_bits(sequence.ids, seen.shape[1]), wait=False)

    def feed_tables(self, sequences: list[Sequence]) -> None:
        self._inputs["tables"].write(self._tables(sequences), wait=False)

    def queue_layers(self, count: int) -> Tensor:
        """Queue so many more layers, or as many as there are, and give their output."""
        inputs, model = self._inputs, self.workspace.model
        if self.shape.prompt:
            ids, positions, starts = inputs["ids"], inputs["places"], inputs["starts"]
        else:
            ids, positions, starts = inputs["tokens"], inputs["positions"], None
        kinds = [Batch(positions, inputs["tables"][kind], starts) for kind in range(len(inputs["tables"]))]
        layers = zip(self.workspace.caches, self.workspace.windowed, strict=True)
        contexts = [Paged(cache, kinds[windowed]) for cache, windowed in layers]
        blocks = model.blocks[2 * self._layers_done :][: 2 * count]
        hidden = model.embedding(ids, positions) if self._hidden is None else self._hidden
        self._hidden, self._layers_done = model.forward(hidden, contexts, blocks), self._layers_done + count
        return self._hidden

    def run(self, results: Tensor, record: bool) -> None:
        """Queue all that is left. `results` starts with the sampler's ids, and then has its log-probabilities."""
        if record and results not in self._graphs:
            with results.device.record() as graph:
                self._queue(results)
            self._graphs[results] = graph
            self.nbytes += graph.nbytes
        if results in self._graphs:
            self._graphs[results].replay()
        else:
            self._queue(results)

    def queue_logits(self, rows: Tensor | slice) -> Tensor:
        """Queue the layers that are left, and the head for some rows of their output."""
        workspace = self.workspace
        x = self.queue_layers(len(workspace.caches))
        chosen = x[rows] if isinstance(rows, slice) else ops.lookup(rows, Weight(PLAIN, x.dtype, x.shape, (x,)))
        return workspace.model.logits(chosen, workspace.logits[: len(chosen)])

    def _queue(self, results: Tensor) -> None:
        inputs, workspace, count = self._inputs, self.workspace, self.shape.sequences
        try:
            if not self.shape.samples:
                self.queue_layers(len(workspace.caches))
                return
            logits = self.queue_logits(inputs["last_rows"] if self.shape.prompt else slice(count))
        finally:
            self._hidden, self._layers_done = None, 0
        seen, results = workspace.seen[:count], results.reinterpret(dtypes.int32, self.shape.results)
        sampler = Sampler(inputs["options"], inputs["seeds"], seen, inputs["positions"], inputs["tokens"])
        logprobs = results[1].reinterpret(dtypes.float32, results.shape[1:])
        ops.sample(logits, sampler, self.shape.alternatives, out=(results[0], logprobs))

    def _tables(self, sequences: list[Sequence]) -> Array:
        """Each sequence's pages and then, where windows have a cache of their own, its pages there."""
        tables = np.zeros(self._inputs["tables"].shape, np.int32)
        for row, sequence in enumerate(sequences):
            pages = sequence.pages[: self.shape.pages]
            tables[0, row, : len(pages)] = pages
            if pages := sequence.window_pages[: self.shape.pages - sequence.window_start]:
                tables[1, row, sequence.window_start :][: len(pages)] = pages
        return tables


def _sampling_options(sequence: Sequence) -> list[float]:
    temperature, *rest = (float(getattr(sequence.options, name)) for name in OPTIONS)
    return [temperature if temperature > _COLDEST else 0, *rest]


def _as_bits(ids: list[int], words: int) -> Array:
    flags = np.zeros(32 * words, bool)
    flags[ids] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)
