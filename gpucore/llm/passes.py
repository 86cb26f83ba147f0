"""One pass of the model over some sequences: its inputs on the device, its work, and the graph that repeats it."""

import itertools
import math
from typing import NamedTuple

import attrs
import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.graph import Graph
from gpucore.core.tensor import Tensor
from gpucore.llm.model import Model
from gpucore.llm.request import Sequence
from gpucore.ops import Batch, KVCache, Sampler, Weight
from gpucore.ops.prepare import PLAIN
from gpucore.ops.sample import OPTIONS

_COLDEST = 1e-20  # below this a temperature is 0, so that no score overflows


@attrs.frozen
class Workspace:
    """What all passes share."""

    model: Model
    caches: tuple[KVCache, ...]
    logits: Tensor  # [most sequences, vocabulary]
    seen: Tensor  # the sampler's, for as many


class PassShape(NamedTuple):
    tokens: int
    sequences: int
    pages: int  # in a row of the tables
    alternatives: int
    prompt: bool
    samples: bool

    @property
    def results(self) -> tuple[int, int, int]:
        return 2, self.sequences, 1 + self.alternatives


class Pass:
    """A step feeds itself: the sampler's tokens and positions are the next one's inputs."""

    def __init__(self, workspace: Workspace, shape: PassShape) -> None:
        self.workspace, self.shape = workspace, shape
        self._graphs: dict[Tensor, Graph] = {}  # by where they put their results
        device, count = workspace.logits.device, shape.sequences
        fields: dict[str, tuple[tuple[int, ...], DType]] = {
            "tables": ((count, shape.pages), dtypes.int32),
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

    def feed(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Queue the inputs for the next `counts` tokens of each sequence. What is left over is padding."""
        packed = np.zeros(self._buffer.nbytes, np.uint8)
        host = {name: np.ndarray(t.shape, t.dtype.storage, packed, t.offset) for name, t in self._inputs.items()}
        host["tables"][:], host["positions"][:] = self._tables(sequences), -1
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            if count == sequence.pending:
                host["tokens"][row], host["positions"][row] = sequence.ids[-1], len(sequence.ids) - 1
                host["seeds"][row], host["options"][row] = sequence.seed, _sampling_options(sequence)
                if sequence.options.repetition_penalty != 1:
                    self.workspace.seen[row].write(_as_bits(sequence.ids, self.workspace.seen.shape[1]), wait=False)
        if self.shape.prompt:
            starts = np.cumsum([0, *counts])
            host["places"][:], host["starts"][:] = -1, starts[-1]
            host["starts"][: len(starts)], host["last_rows"][: len(counts)] = starts, starts[1:] - 1
            for sequence, start, count in zip(sequences, starts, counts, strict=False):
                host["ids"][start : start + count] = sequence.ids[sequence.cached : sequence.cached + count]
                host["places"][start : start + count] = np.arange(sequence.cached, sequence.cached + count)
        self._buffer.write(packed, wait=False)

    def feed_tables(self, sequences: list[Sequence]) -> None:
        self._inputs["tables"].write(self._tables(sequences), wait=False)

    def hidden(self) -> Tensor:
        """Queue the layers alone."""
        inputs, workspace = self._inputs, self.workspace
        if self.shape.prompt:
            ids, batch = inputs["ids"], Batch(inputs["places"], inputs["tables"], inputs["starts"])
        else:
            ids, batch = inputs["tokens"], Batch(inputs["positions"], inputs["tables"])
        return workspace.model.forward(ids, batch, workspace.caches)

    def run(self, results: Tensor, record: bool) -> None:
        """Queue it all. `results` starts with the sampler's ids, and then has its log-probabilities."""
        if record and results not in self._graphs:
            with results.device.record() as graph:
                self._queue(results)
            self._graphs[results] = graph
        if results in self._graphs:
            self._graphs[results].replay()
        else:
            self._queue(results)

    def _queue(self, results: Tensor) -> None:
        inputs, workspace, count = self._inputs, self.workspace, self.shape.sequences
        x = self.hidden()
        if not self.shape.samples:
            return
        if self.shape.prompt:
            x = ops.lookup(inputs["last_rows"], Weight(PLAIN, x.dtype, x.shape, (x,)))
        logits = workspace.model.logits(x, workspace.logits[:count])
        seen, results = workspace.seen[:count], results.reinterpret(dtypes.int32, self.shape.results)
        sampler = Sampler(inputs["options"], inputs["seeds"], seen, inputs["positions"], inputs["tokens"])
        logprobs = results[1].reinterpret(dtypes.float32, results.shape[1:])
        ops.sample(logits, sampler, self.shape.alternatives, out=(results[0], logprobs))

    def _tables(self, sequences: list[Sequence]) -> Array:
        tables = np.zeros((self.shape.sequences, self.shape.pages), np.int32)
        for table, sequence in zip(tables, sequences, strict=False):
            pages = sequence.pages[: len(table)]
            table[: len(pages)] = pages
        return tables


def _sampling_options(sequence: Sequence) -> list[float]:
    temperature, *rest = (float(getattr(sequence.options, name)) for name in OPTIONS)
    return [temperature if temperature > _COLDEST else 0, *rest]


def _as_bits(ids: list[int], words: int) -> Array:
    flags = np.zeros(32 * words, bool)
    flags[ids] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)
