"""One pass of the model over some sequences: its inputs on the devices, its work, and the graphs that repeat it."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import attrs
import numpy as np

from gpucore import ops
from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.graph import on_host
from gpucore.core.peer import PeerCopier
from gpucore.core.tensor import Tensor
from gpucore.llm.history import PassShape
from gpucore.llm.inputs import Fields, Inputs
from gpucore.llm.piecewise import PiecewiseGraph
from gpucore.llm.plan import MemoryPlan, Part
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
    parts: tuple[Part, ...]
    stores: tuple[_Store, ...]  # one for each layer, on its device
    logits: Tensor  # [the most rows, vocabulary], on the last part's
    seen: Tensor  # the sampler's, for as many
    copiers: Mapping[tuple[Device, Device], PeerCopier]  # from each device to each other one

    @classmethod
    def allocate(cls, model: Model, plan: MemoryPlan, parts: list[Part]) -> Self:
        stores: list[_Store] = []
        for device, state in ((part.device, state) for part in parts for state in model.states_of(part.layers)):
            if isinstance(state, KVPages):
                windowed = bool(plan.window and state.window)
                pages = (plan.window_tokens if windowed else plan.cache_tokens) // PAGE
                stores.append(_Store(state.allocate(device, pages), windowed))
            elif isinstance(state, SharedPages):
                stores.append(stores[state.layer])
            else:
                stores.append(_Store(state.allocate(device, plan.state_slots) if state else ()))
        device, rows, vocabulary = parts[-1].device, plan.logit_rows, model.architecture.vocabulary
        logits = device.empty((rows, vocabulary), name="logits")
        seen = device.zeros((rows, -(-vocabulary // 32)), dtypes.uint32, "seen tokens")
        copiers = {pair: PeerCopier(*pair) for pair in itertools.permutations((part.device for part in parts), 2)}
        return cls(model, tuple(parts), tuple(stores), logits, seen, copiers)

    @property
    def embedding_device(self) -> Device:
        return self.parts[-1 if self.model.embedding_with_head else 0].device


class Pass:
    """A step feeds itself: the sampler's tokens and positions are the next one's inputs."""

    def __init__(self, workspace: Workspace, shape: PassShape) -> None:
        self.workspace, self.shape = workspace, shape
        self.seconds = math.inf  # that its last run took, for a pass over prompts
        self.nbytes = 0  # of scratch that its recordings keep on a device, at most
        self._carried: list[Tensor] = []  # after the layers queued so far: the stream, and any per-layer inputs
        self._layers_done = 0
        self._steering: SteeringInputs | None = None
        self._graphs: dict[Tensor | None, PiecewiseGraph] = {}  # by where they put their results
        self._recording: PiecewiseGraph | None = None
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
        *others, last = (part.device for part in workspace.parts)
        self._inputs = inputs = Inputs(last, fields, others)
        self._ids, self._positions = ("ids", "places") if shape.prompt else ("tokens", "positions")
        self._contexts = list(self._each_context())
        seen = workspace.seen[: shape.rows]
        self._sampler = Sampler(inputs["options"], inputs["seeds"], seen, inputs["positions"], inputs["tokens"])

    @property
    def recordings(self) -> int:
        return len(self._graphs)

    @property
    def device(self) -> Device:
        """Of the layer that was queued last, or else of the embedding."""
        return self._carried[0].device if self._carried else self.workspace.embedding_device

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

    def feed_back(self) -> None:
        """Queue a copy of the sampler's tokens and positions to the other parts."""
        *others, last = (part.device for part in self.workspace.parts)
        for device in others:
            source, target = (self._inputs.span(each, "tokens", "positions") for each in (last, device))
            self.workspace.copiers[last, device].copy([source], [target])

    def queue_layers(self, count: int) -> Tensor:
        """Queue so many more layers, or as many as there are, and give their output."""
        model, parts, first = self.workspace.model, self.workspace.parts, self._layers_done
        if not self._carried:
            self._embed()
        self._layers_done += count
        for part in parts:
            if blocks := model.blocks[2 * max(first, part.layers.start) : 2 * min(self._layers_done, part.layers.stop)]:
                self._move_to(part.device)
                x, *rest = self._carried
                self._carried = [model.forward(x, self._contexts, blocks, *rest), *rest]
        if first < len(model.layers) <= self._layers_done and isinstance(model, ModelWithMTP):
            model.follow(self._inputs[self._ids], self._carried[0], *self._contexts[-2:])
        return self._carried[0]

    def run(self, results: Tensor, record: bool) -> None:
        """Queue all that is left. `results` starts with the sampler's ids, and then has its log-probabilities."""
        target = None if self.shape.steered else results
        if record and target not in self._graphs:
            self._graphs[target] = self._record(target)
            self.nbytes += self._graphs[target].nbytes
        if graph := self._graphs.get(target):
            graph.replay()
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
            *_, last, pages = self._contexts
            return model.draft(self._inputs[self._ids], last, pages, workspace.logits[: self.shape.rows])
        x = self.queue_layers(len(workspace.model.layers))
        chosen = x[rows] if isinstance(rows, slice) else ops.lookup(rows, Weight(PLAIN, x.dtype, x.shape, (x,)))
        return workspace.model.logits(chosen, workspace.logits[: len(chosen)])

    def _embed(self) -> None:
        model, first = self.workspace.model, self.workspace.parts[0].device
        inputs = self._inputs.on[self.workspace.embedding_device]
        self._carried = [model.embedding(inputs[self._ids], inputs[self._positions])]
        self._move_to(first)
        if model.layer_inputs:
            self._carried.append(model.layer_inputs(self._inputs.on[first][self._ids], self._carried[0]))

    def _move_to(self, device: Device) -> None:
        """Go on there, with a copy of what is carried."""
        if device is self.device:
            return
        copier, sources = self.workspace.copiers[self.device, device], self._carried
        if self._recording:
            self._recording.cut(device)
        targets = tuple(device.empty(x.shape, x.dtype, "residual stream") for x in sources)
        on_host(device, functools.partial(copier.copy, sources, targets))
        self._carried = list(targets)

    def _record(self, results: Tensor | None) -> PiecewiseGraph:
        try:
            with PiecewiseGraph(self.workspace.embedding_device) as self._recording:
                self._queue(results)
                return self._recording
        finally:
            self._recording = None

    def _queue(self, results: Tensor | None) -> None:
        try:
            if not self.shape.samples:
                self.queue_layers(len(self.workspace.model.layers))
                return
            some = self.shape.prompt and not self.shape.verifies
            logits = self.queue_logits(self._inputs["last_rows"] if some else slice(self.shape.rows))
        finally:
            self._carried, self._layers_done = [], 0
        if results is not None:
            ops.sample(logits, self._sampler, self.shape.alternatives, out=self._split(results))

    def _split(self, results: Tensor) -> tuple[Tensor, Tensor]:
        both = results.reinterpret(dtypes.int32, self.shape.results)
        return both[0], both[1].reinterpret(dtypes.float32, both.shape[1:])

    def _each_context(self) -> Iterator[Any]:
        """For each store, a `Paged` or a `Recurrent`."""
        workspace = self.workspace
        for part in workspace.parts:
            inputs, layers = self._inputs.on[part.device], part.layers
            tables, slots = inputs["tables"], Slots(inputs["sources"], inputs["targets"])
            batches = [
                Batch(inputs[self._positions], tables[kind], inputs.get("starts")) for kind in range(len(tables))
            ]
            for store in workspace.stores[layers.start :][: len(workspace.model.states_of(layers))]:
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
