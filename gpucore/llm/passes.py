"""One pass of the model over some sequences: its inputs on the device, its work, and the graph that repeats it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import attrs
import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.graph import Graph
from gpucore.core.tensor import Tensor
from gpucore.llm.history import PassShape
from gpucore.llm.inputs import Fields, Inputs
from gpucore.llm.plan import MemoryPlan
from gpucore.llm.request import Sequence
from gpucore.llm.sampling import SteeringInputs, sampler_fields, sampling_options
from gpucore.models.model import Model
from gpucore.models.mtp import ModelWithMTP
from gpucore.models.state import KVPages, Paged, Recurrent, SharedPages
from gpucore.ops import PAGE, Batch, KVCache, Sampler, Weight
from gpucore.ops.transformer.prepare import PLAIN
from gpucore.ops.transformer.sample_steered import sample_steered
from gpucore.ops.transformer.slots import Slots


@attrs.frozen
class _Store:
    """Where a layer keeps its sequences."""

    tensors: KVCache | tuple[Tensor, ...]  # pages, or slots of recurrent state
    windowed: bool = False  # its pages are those for sliding windows


@attrs.frozen
class Workspace:
    """What all passes share."""

    model: Model
    stores: tuple[_Store, ...]  # one for each layer
    logits: Tensor  # [the most rows, vocabulary]
    seen: Tensor  # the sampler's, for as many

    @classmethod
    def allocate(cls, model: Model, plan: MemoryPlan, device: Device) -> Self:
        stores: list[_Store] = []
        for state in model.states:
            if isinstance(state, KVPages):
                windowed = bool(plan.window and state.window)
                pages = (plan.window_tokens if windowed else plan.cache_tokens) // PAGE
                stores.append(_Store(state.allocate(device, pages), windowed))
            elif isinstance(state, SharedPages):
                stores.append(stores[state.layer])
            else:
                stores.append(_Store(state.allocate(device, plan.state_slots) if state else ()))
        rows, vocabulary = plan.logit_rows, model.architecture.vocabulary
        logits = device.empty((rows, vocabulary), name="logits")
        seen = device.zeros((rows, -(-vocabulary // 32)), dtypes.uint32, "seen tokens")
        return cls(model, tuple(stores), logits, seen)


class Pass:
    """A step feeds itself: the sampler's tokens and positions are the next one's inputs."""

    def __init__(self, workspace: Workspace, shape: PassShape) -> None:
        self.workspace, self.shape = workspace, shape
        self.seconds = math.inf  # that its last run took, for a pass over prompts
        self.nbytes = 0  # of scratch that its recordings keep
        self._hidden: Tensor | None = None  # after the layers that have been queued so far
        self._layer_inputs: Tensor | None = None  # in a model with per-layer embeddings
        self._layers_done = 0
        self._steering: SteeringInputs | None = None
        self._graphs: dict[Tensor | None, Graph] = {}  # by where they put their results
        count, kinds = shape.sequences, 1 + any(store.windowed for store in workspace.stores)
        fields: Fields = {
            "tables": ((kinds, count, shape.pages), dtypes.int32),
            "sources": ((count,), dtypes.int32),
            "targets": ((shape.tokens,), dtypes.int32),
            **sampler_fields(shape.rows),
        }
        if shape.prompt:
            sizes = {"ids": shape.tokens, "places": shape.tokens, "starts": count + 1, "last_rows": count}
            fields |= {name: ((size,), dtypes.int32) for name, size in sizes.items()}
        self._inputs = inputs = Inputs(workspace.logits.device, fields)
        self._ids = inputs["ids" if shape.prompt else "tokens"]
        self._positions = inputs["places" if shape.prompt else "positions"]
        seen = workspace.seen[: shape.rows]
        self._sampler = Sampler(inputs["options"], inputs["seeds"], seen, inputs["positions"], inputs["tokens"])

    @property
    def recordings(self) -> int:
        return len(self._graphs)

    def feed(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Queue the inputs for the next `counts` tokens of each sequence. What is left over is padding."""
        host, shape, row = self._inputs.blank(), self.shape, 0
        _write_places(host, sequences, counts)
        host["positions"].fill(-1)
        for sequence, count in zip(sequences, counts, strict=True):
            end, samples = sequence.cached + count, count if shape.verifies else 1
            rows, row = slice(row, row + samples), row + samples
            if count >= sequence.pending or not shape.prompt:
                host["positions"][rows] = np.arange(end - samples, end)
                host["seeds"][rows], host["options"][rows] = sequence.seed, sampling_options(sequence)
            if not shape.prompt:
                host["tokens"][rows] = sequence.ids[end - 1]
        if shape.prompt:
            _write_prompts(host, sequences, counts)
        self._inputs.send()

    def feed_places(self, sequences: list[Sequence], counts: list[int]) -> None:
        """Queue only their pages and slots."""
        _write_places(self._inputs.blank(), sequences, counts)
        self._inputs.send("targets")

    def queue_layers(self, count: int) -> Tensor:
        """Queue so many more layers, or as many as there are, and give their output."""
        model, ids, contexts = self.workspace.model, self._ids, list(self._contexts())
        blocks = model.blocks[2 * self._layers_done :][: 2 * count]
        if self._hidden is None:
            self._hidden = model.embedding(ids, self._positions)
            self._layer_inputs = model.layer_inputs(ids, self._hidden) if model.layer_inputs else None
        self._hidden = model.forward(self._hidden, contexts, blocks, self._layer_inputs)
        self._layers_done += count
        if blocks and self._layers_done >= len(model.layers) and isinstance(model, ModelWithMTP):
            model.follow(ids, self._hidden, *contexts[-2:])
        return self._hidden

    def run(self, results: Tensor, record: bool) -> None:
        """Queue all that is left. `results` starts with the sampler's ids, and then has its log-probabilities."""
        target = None if self.shape.steered else results
        if record and target not in self._graphs:
            with results.device.record() as graph:
                self._queue(target)
            self._graphs[target] = graph
            self.nbytes += graph.nbytes
        if target in self._graphs:
            self._graphs[target].replay()
        else:
            self._queue(target)

    def sample_steered(self, results: Tensor, sampled: list[Sequence | None]) -> None:
        """Queue the sampling that `run` leaves out of a steered pass."""
        logits = self.workspace.logits[: self.shape.rows]
        self._steering = self._steering or SteeringInputs(logits)
        steering = self._steering.feed(sampled)
        sample_steered(logits, steering, self._sampler, self.shape.alternatives, out=self._split(results))

    def queue_logits(self, rows: Tensor | slice) -> Tensor:
        """Queue the layers that are left, and the head for some rows of their output."""
        workspace = self.workspace
        if self.shape.mtp and isinstance(model := workspace.model, ModelWithMTP):
            *_, last, pages = self._contexts()
            return model.draft(self._ids, last, pages, workspace.logits[: self.shape.rows])
        x = self.queue_layers(len(workspace.model.layers))
        chosen = x[rows] if isinstance(rows, slice) else ops.lookup(rows, Weight(PLAIN, x.dtype, x.shape, (x,)))
        return workspace.model.logits(chosen, workspace.logits[: len(chosen)])

    def _queue(self, results: Tensor | None) -> None:
        try:
            if not self.shape.samples:
                self.queue_layers(len(self.workspace.model.layers))
                return
            some = self.shape.prompt and not self.shape.verifies
            logits = self.queue_logits(self._inputs["last_rows"] if some else slice(self.shape.rows))
        finally:
            self._hidden, self._layer_inputs, self._layers_done = None, None, 0
        if results is not None:
            ops.sample(logits, self._sampler, self.shape.alternatives, out=self._split(results))

    def _split(self, results: Tensor) -> tuple[Tensor, Tensor]:
        both = results.reinterpret(dtypes.int32, self.shape.results)
        return both[0], both[1].reinterpret(dtypes.float32, both.shape[1:])

    def _contexts(self) -> Iterator[Any]:
        """For each store, a `Paged` or a `Recurrent`."""
        tables, slots = self._inputs["tables"], Slots(self._inputs["sources"], self._inputs["targets"])
        starts = self._inputs["starts"] if self.shape.prompt else None
        batches = [Batch(self._positions, tables[kind], starts) for kind in range(len(tables))]
        for store in self.workspace.stores:
            if isinstance(store.tensors, KVCache):
                yield Paged(store.tensors, batches[store.windowed])
            else:
                yield Recurrent(store.tensors, batches[0], slots)


def _write_places(host: Mapping[str, Array], sequences: list[Sequence], counts: list[int]) -> None:
    """Each sequence's pages, its pages in the cache for windows, and the slots that it reads and saves its state in."""
    tables, sources, targets = host["tables"], host["sources"], host["targets"]
    sources[:], targets[:], width, start = -1, -1, tables.shape[2], 0
    for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
        pages = sequence.pages[:width]
        tables[0, row, : len(pages)] = pages
        if pages := sequence.window_pages[: width - sequence.window_start]:
            tables[1, row, sequence.window_start :][: len(pages)] = pages
        if sequence.slot is not None:
            sources[row] = sequence.snapshots.get(sequence.cached, sequence.slot) if sequence.cached else -1
            targets[start + count - 1] = sequence.slot
            for end, slot in sequence.snapshots.items():
                if 0 < end - sequence.cached <= count:
                    targets[start + end - sequence.cached - 1] = slot
        start += count


def _write_prompts(host: Mapping[str, Array], sequences: list[Sequence], counts: list[int]) -> None:
    host["places"].fill(-1)
    start = 0
    for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
        first, end = sequence.cached, start + count
        host["ids"][start:end] = sequence.ids[first : first + count] + sequence.draft
        host["places"][start:end] = np.arange(first, first + count)
        host["starts"][row], host["last_rows"][row], start = start, end - 1, end
    host["starts"][len(sequences) :] = start
