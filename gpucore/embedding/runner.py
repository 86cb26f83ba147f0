"""Runs batches through a model in fixed memory, replaying recorded passes and keeping the device fed."""

import bisect
import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import BudgetExceeded, Error, OutOfMemory
from gpucore.core.graph import Graph
from gpucore.core.queues import drain
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor
from gpucore.embedding.pace import Pace
from gpucore.embedding.pipeline import Inputs, Pipeline
from gpucore.embedding.tokens import Tokens
from gpucore.embedding.turns import Turns
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import SummedEmbedding
from gpucore.models.state import Packed
from gpucore.ops.transformer.encoder_attention import spans_of

_CPU_BATCH = 512  # tokens: few enough to stay in a processor's cache
_UNIT_BATCH = 128  # tokens for each of a GPU's multiprocessors, so that tiles share out evenly among them
_SHORT = 8  # a batch has room for one text for each this many tokens
_QUERY = 32  # tokens in a text whose latency matters
_IN_FLIGHT = 4
_SHORTAGE = (OutOfMemory, BudgetExceeded)

Memory = TypeVar("Memory", Array, Tensor)


class _Slot(NamedTuple):
    """Host memory for one batch on its way."""

    inputs: Array
    vectors: Array


@attrs.define(eq=False)
class _Pass:
    """One batch's way through the model."""

    tokens: Tokens
    skip: int
    blocks: range  # still to be queued
    paused: Array | None = None  # its activations, while other calls have their turn
    done: Event | None = None
    pending: Array | None = None  # where in a slot its vectors will be
    vectors: Array | None = None

    def wait(self) -> Array:
        """Safe across threads: the slot is used again only once `vectors` is set."""
        if self.vectors is None:
            assert self.done is not None and self.pending is not None
            self.done.synchronize()
            copied = self.pending.copy()
            if self.vectors is None:
                self.vectors = copied
        return self.vectors


def plan_runner(pipeline: Pipeline, batch_tokens: int | None, longest: int) -> "Runner":
    """A runner for texts of up to `longest` tokens, with the largest batch up to the usual one that memory allows."""
    if batch_tokens:
        return Runner(pipeline, batch_tokens, longest)
    device, model = pipeline.device, pipeline.model
    tokens = usual = _CPU_BATCH if device.info.kind == "cpu" else _UNIT_BATCH * max(device.info.units, 16)
    a_token = (
        model.architecture.width + _attended_width(model.architecture) + max(model.inner_widths)
    ) * pipeline.dtype.itemsize
    room = device.memory().plannable
    while tokens > longest:
        if 8 * tokens * a_token <= room:  # the ops need scratch too, and other models may follow
            with contextlib.suppress(*_SHORTAGE):
                return Runner(pipeline, tokens, longest)
        tokens //= 2
    try:
        return Runner(pipeline, min(usual, longest), longest)
    except _SHORTAGE as error:
        raise type(error)(
            f"{error.message}. That is for texts of {longest:,} tokens; a lower max_tokens needs less"
        ) from error


class Runner:
    """Threads take turns, a piece at a time: a batch, or on a slow device some of a batch's blocks.

    It holds all the memory that a full batch needs. Anything more only makes it faster, and is done without if short.
    """

    def __init__(self, pipeline: Pipeline, batch_tokens: int, longest: int) -> None:
        """Texts share a batch up to `batch_tokens`. One may have up to `longest`."""
        self.batch_tokens, tokens = batch_tokens, max(batch_tokens, longest)
        self.pipeline, self.model = pipeline, pipeline.model
        self.device = device = pipeline.device
        self.max_tokens, self.max_texts = tokens, _texts(batch_tokens)
        self.turns, self.pace = Turns(), Pace()

        self._inputs = device.empty(_input_size(tokens), np.int32, "token ids")
        self._vectors = device.empty((_texts(tokens), pipeline.description.dimensions), name="text vectors")
        about, self._inner_widths = self.model.architecture, self.model.inner_widths
        self._x = device.empty((tokens, about.width), pipeline.dtype, "activations")
        self._attended = device.empty((tokens, _attended_width(about)), pipeline.dtype, "activations")
        self._inner = device.empty(tokens * max(self._inner_widths), pipeline.dtype, "activations")
        self._padding_id = pipeline.description.padding_id
        self._second_type = self.model.embedding.second_type if isinstance(self.model.embedding, SummedEmbedding) else 0
        self._slots = deque(
            _Slot(device.pinned(self._inputs.shape, np.int32), device.pinned(self._vectors[: self.max_texts].shape))
            for _ in range(_IN_FLIGHT)
        )
        self._queued: deque[_Pass] = deque()  # of all threads, oldest first
        self._stream = device.local.queue  # that the newest of them is on
        self._counting = np.arange(tokens, dtype=np.int32)
        self._alone = spans_of(np.ones(tokens, np.int32))  # each token that pads a batch is a text of its own
        self._on_cpu = device.info.kind == "cpu"
        self._sizes = _close_sizes(tokens) if self._on_cpu else _spread_sizes(tokens)
        self._graphs = {tokens: self._record(tokens)}
        # A processor has too many sizes to record them all now, and records one for little more than running it.
        with contextlib.suppress(*_SHORTAGE):
            self._record_if_room(size for size in self._sizes if size <= _QUERY or not self._on_cpu)

    def run(self, batches: Iterable[Tokens], skip: int) -> Iterator[tuple[Tokens, Array]]:
        """Each batch with its vectors. Pooling leaves out each text's first `skip` tokens."""
        passes: deque[_Pass] = deque()
        new = True
        for tokens in batches:
            passes.append(current := _Pass(tokens, skip, self.model.blocks))
            while current.blocks:
                self.turns.run(partial(self._take_turn, current), new=new)
                new = False
            while passes and passes[0].vectors is not None:
                yield passes[0].tokens, passes.popleft().wait()
        for each in passes:
            yield each.tokens, each.wait()

    def _take_turn(self, current: _Pass) -> None:
        try:
            if self._stream is not self.device.local.queue:  # all passes share one memory, so they must not overlap
                self._wait_until(0)
                self._stream = self.device.local.queue
            self._wait_until(_IN_FLIGHT - 1)
            slot = self._slots[0]
            try:
                self._queue(current, slot, self._recorded_size(current.tokens))
            except _SHORTAGE:
                self._queue_padded(current, slot)
            if not current.blocks:
                current.pending = slot.vectors[: len(current.tokens.counts)]
                self._vectors.buffer.read(out=current.pending, wait=False)
                current.done = self.device.event()
                self._slots.rotate()
                self._queued.append(current)
                # What is queued holds up the next caller, so it too is kept to one piece.
                self._wait_until(self.pace.batches_a_piece(len(current.tokens.ids), _IN_FLIGHT) - 1)
        except BaseException:
            drain(self.device)  # or work on its way would share memory with the next turn's
            with contextlib.suppress(Error):
                self._wait_until(0)
            raise

    def _wait_until(self, queued: int) -> None:
        while len(self._queued) > queued:
            self._queued[0].wait()
            self._queued.popleft()

    def _queue(self, current: _Pass, slot: _Slot, recorded: int | None) -> None:
        """Queue the rest of a pass. If that is over a piece, stop after any piece at which others wait."""
        size = recorded or max(len(current.tokens.ids), 1)
        texts = _texts(size) if recorded else len(current.tokens.counts)
        self._write(current, slot, size, texts)
        whole = len(self.model.blocks)
        if current.paused is not None:
            self._x[:size].buffer.write(current.paused)
        elif recorded and self.pace.blocks_a_piece(size, whole) == whole:
            if size not in self._graphs:
                self._record_if_room([size])
            if size in self._graphs:
                with self.pace.timing(self.device, size):
                    self._graphs[size].replay()
                current.blocks = range(0)
        while current.blocks:
            piece = current.blocks[: self.pace.blocks_a_piece(size, whole)]
            with self.pace.timing(self.device, size, len(piece) / whole):
                self._forward(size, texts, piece)
            current.blocks = current.blocks[len(piece) :]
            if current.blocks:
                self.device.event().synchronize()
                if self.turns.waiting:
                    current.paused = self._x[:size].numpy()
                    return

    def _queue_padded(self, current: _Pass, slot: _Slot) -> None:
        """Start a pass again on a graph that is recorded already, and so needs no more memory."""
        self.device.synchronize()  # the first try may still be reading the slot
        size = min(size for size in self._graphs if size >= _least_size(current.tokens))
        self._write(current, slot, size, _texts(size))
        self._graphs[size].replay()
        current.blocks = range(0)

    def _write(self, current: _Pass, slot: _Slot, size: int, texts: int) -> None:
        inputs = slot.inputs[: 4 * size + 2 * texts]
        self._describe(current.tokens, current.skip, *_split(inputs, size))
        self._inputs.buffer.write(inputs, wait=False)

    def _recorded_size(self, tokens: Tokens) -> int | None:
        """The size to pad a batch to, or None to run it as it is."""
        least = _least_size(tokens)
        # Many tiny texts need a size far above their tokens, which only a processor would notice.
        if least > self._sizes[-1] or (self._on_cpu and least > len(tokens.ids) + _SHORT):
            return None
        return self._sizes[bisect.bisect_left(self._sizes, least)]

    def _describe(self, tokens: Tokens, skip: int, ids: Array, positions: Array, spans: Array, pooled: Array) -> None:
        """Fill in the `Inputs` on the host."""
        count, texts = len(tokens.ids), len(tokens.counts)
        ids[:count], ids[count:], positions[count:] = tokens.ids, 0, 0
        spans[count:], pooled[texts:] = self._alone[count : len(ids)], 0
        if texts == 1:  # a query's latency is mostly such calls to NumPy
            spans[:count, 0], spans[:count, 1], pooled[0, 0], pooled[0, 1] = 0, count, skip, count
        else:
            pooled[:texts] = bounds = spans_of(tokens.counts)
            spans[:count] = bounds.repeat(tokens.counts, 0)
            pooled[:texts, 0] += skip
        firsts = spans[:count, 0]
        if (padding := self._padding_id) is None:
            np.subtract(self._counting[:count], firsts, out=positions[:count])
        else:
            counted = tokens.ids != padding
            before = counted.cumsum() - counted
            positions[:count] = padding + (before - before[firsts] + 1) * counted
        if tokens.seconds is not None:
            second = self._counting[:count] >= spans[:count, 1] - tokens.seconds.repeat(tokens.counts)
            positions[:count] += self._second_type * second

    def _forward(self, size: int, texts: int, blocks: range) -> None:
        ids, positions, spans, pooled = _split(self._inputs[: 4 * size + 2 * texts], size)
        inner = {width: self._inner[: size * width].reshape(size, width) for width in self._inner_widths}
        inputs = Inputs(ids, positions, Packed(spans, inner, self._attended[:size]), pooled)
        self.pipeline.forward(inputs, self._x[:size], self._vectors[:texts], blocks)

    def _record(self, size: int) -> Graph:
        with self.device.record() as graph:
            self._forward(size, _texts(size), self.model.blocks)
        return graph

    def _record_if_room(self, sizes: Iterable[int]) -> None:
        """A graph keeps its scratch, which must not come out of what other models count on."""
        room, most = self.device.memory().plannable, self._graphs[self.max_tokens].nbytes
        for size in sizes:
            if size not in self._graphs and most * size <= room * self.max_tokens:
                self._graphs[size] = self._record(size)
                room -= self._graphs[size].nbytes


def _attended_width(architecture: Architecture) -> int:
    return architecture.heads * architecture.head_size


def _least_size(tokens: Tokens) -> int:
    """Of a recorded pass that has room for a batch's tokens and its texts."""
    return max(len(tokens.ids), _SHORT * (len(tokens.counts) - 1) + 1)


def _close_sizes(most: int) -> list[int]:
    """For a processor, which pays in full for padding."""
    return [size for size in (*range(2, _QUERY, 2), *range(_QUERY, _CPU_BATCH + 1, 4)) if size <= most]


def _spread_sizes(most: int) -> list[int]:
    """For a GPU: 16, 32, then two to each doubling."""
    sizes = [16, *(step << doubling for doubling in range(most.bit_length()) for step in (32, 48))]
    return [*(size for size in sizes if size < most), most]


def _texts(tokens: int) -> int:
    return -(-tokens // _SHORT)


def _input_size(tokens: int) -> int:
    return 4 * tokens + 2 * _texts(tokens)


def _split(inputs: Memory, size: int) -> tuple[Memory, Memory, Memory, Memory]:
    """The parts of the `Inputs` for `size` tokens, which travel as one array."""
    pairs = inputs[2 * size :].reshape(-1, 2)
    return inputs[:size], inputs[size : 2 * size], pairs[:size], pairs[size:]
