"""Runs batches through a model in fixed memory, replaying recorded passes and keeping the device fed."""

import bisect
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np

from gpucore.core.driver import Step
from gpucore.core.dtypes import Array
from gpucore.core.graph import Graph
from gpucore.core.streams import Event
from gpucore.core.tensor import Tensor
from gpucore.embedding.model import Batch, Model, Scratch
from gpucore.embedding.tokens import Tokens
from gpucore.ops.encoder_attention import spans_of

_CPU_BATCH = 512  # tokens: few enough to stay in a processor's cache
_UNIT_BATCH = 128  # tokens for each of a GPU's multiprocessors, so that tiles share out evenly among them
_SHORT = 8  # a batch has room for one text for each this many tokens
_QUERY = 32  # tokens in a text whose latency matters
_IN_FLIGHT = 4

Memory = TypeVar("Memory", Array, Tensor)


class _Slot(NamedTuple):
    """Host memory for one batch on its way."""

    inputs: Array
    vectors: Array


class Runner:
    """Not for several threads at once."""

    def __init__(self, model: Model, batch_tokens: int | None) -> None:
        self.model, about = model, model.description
        self.device = device = model.words.device
        self._widest = max(3 * about.width, about.inner_width)
        self.max_tokens = tokens = max(batch_tokens or self._affordable(), about.max_tokens)
        self.max_texts = _texts(tokens)

        self._inputs = device.empty(_input_size(tokens), np.int32, "token ids")
        self._vectors = device.empty((self.max_texts, about.dimensions), name="text vectors")
        self._x, self._attended = (device.empty((tokens, about.width), model.dtype, "activations") for _ in range(2))
        self._wide = device.empty(tokens * self._widest, model.dtype, "activations")
        self._slots = [
            _Slot(device.pinned(self._inputs.shape, np.int32), device.pinned(self._vectors.shape))
            for _ in range(_IN_FLIGHT)
        ]
        self._counting = np.arange(tokens, dtype=np.int32)
        self._alone = spans_of(np.ones(tokens, np.int32))  # each token that pads a batch is a text of its own
        self._on_cpu = device.info.kind == "cpu"
        self._sizes = _close_sizes(tokens) if self._on_cpu else _spread_sizes(tokens)
        # A processor has too many sizes to record them all now, and records one for little more than running it.
        self._graphs = {size: self._record(size) for size in self._sizes if size <= _QUERY or not self._on_cpu}

    def run(self, batches: Iterable[Tokens], skip: int) -> Iterator[tuple[Tokens, Array]]:
        """Each batch with its vectors, which are good until the next. Pooling leaves out each text's first `skip`."""
        flying: deque[tuple[Event, Tokens, Array]] = deque()
        for slot, tokens in zip(cycle(self._slots), batches):
            vectors = self._start(slot, tokens, skip)
            flying.append((self.device.event(), tokens, vectors))
            if len(flying) == _IN_FLIGHT:
                yield _land(*flying.popleft())
        for flight in flying:
            yield _land(*flight)

    def _start(self, slot: _Slot, tokens: Tokens, skip: int) -> Array:
        texts, size = len(tokens.counts), self._recorded_size(tokens)
        if size is None:
            size, room = max(len(tokens.ids), 1), texts
            work: Step = partial(self._forward, size, room)
        else:
            if size not in self._graphs:
                self._graphs[size] = self._record(size)
            room, work = _texts(size), self._graphs[size].replay
        inputs, vectors = slot.inputs[: 4 * size + 2 * room], slot.vectors[:texts]
        self._describe(tokens, skip, *_split(inputs, size))
        self._inputs.buffer.write(inputs, wait=False)
        work()
        self._vectors.buffer.read(out=vectors, wait=False)
        return vectors

    def _recorded_size(self, tokens: Tokens) -> int | None:
        """The size to pad a batch to, or None to run it as it is."""
        least = max(len(tokens.ids), _SHORT * (len(tokens.counts) - 1) + 1)
        # Many tiny texts need a size far above their tokens, which only a processor would notice.
        if least > self._sizes[-1] or (self._on_cpu and least > len(tokens.ids) + _SHORT):
            return None
        return self._sizes[bisect.bisect_left(self._sizes, least)]

    def _describe(self, tokens: Tokens, skip: int, ids: Array, positions: Array, spans: Array, pooled: Array) -> None:
        """Fill in a `Batch` on the host."""
        count, texts, bounds = len(tokens.ids), len(tokens.counts), spans_of(tokens.counts)
        ids[:count], ids[count:], positions[count:] = tokens.ids, 0, 0
        spans[:count], spans[count:] = bounds.repeat(tokens.counts, 0), self._alone[count : len(ids)]
        pooled[:texts], pooled[texts:] = bounds, 0
        if skip:
            pooled[:texts, 0] += skip
        firsts = spans[:count, 0]
        if (padding := self.model.description.padding_id) is None:
            np.subtract(self._counting[:count], firsts, out=positions[:count])
        else:
            counted = tokens.ids != padding
            before = counted.cumsum() - counted
            positions[:count] = padding + (before - before[firsts] + 1) * counted

    def _forward(self, size: int, texts: int) -> None:
        about = self.model.description
        qkv, inner = (self._wide[: size * width].reshape(size, width) for width in (3 * about.width, about.inner_width))
        batch = Batch(*_split(self._inputs[: 4 * size + 2 * texts], size))
        self.model.forward(batch, Scratch(self._x[:size], self._attended[:size], qkv, inner), self._vectors[:texts])

    def _record(self, size: int) -> Graph:
        with self.device.record() as graph:
            self._forward(size, _texts(size))
        return graph

    def _affordable(self) -> int:
        """The usual batch, halved until its activations take at most an eighth of the memory that is left."""
        info = self.device.info
        tokens = _CPU_BATCH if info.kind == "cpu" else _UNIT_BATCH * max(info.units, 16)
        a_token = (2 * self.model.description.width + self._widest) * self.model.dtype.itemsize
        available = self.device.memory().available
        while tokens > 1 and 8 * tokens * a_token > available:
            tokens //= 2
        return tokens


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
    """The parts of a `Batch` of `size` tokens, which travel as one array."""
    pairs = inputs[2 * size :].reshape(-1, 2)
    return inputs[:size], inputs[size : 2 * size], pairs[:size], pairs[size:]


def _land(done: Event, tokens: Tokens, vectors: Array) -> tuple[Tokens, Array]:
    done.synchronize()
    return tokens, vectors
