"""The jobs of `gpucore bench`: what a device's hardware allows, and what gpucore makes of it."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

from gpucore import ops
from gpucore.compiler.kernel import Kernel
from gpucore.core import dtypes, quants
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ValidationFailed
from gpucore.core.features import Feature
from gpucore.core.info import DeviceInfo
from gpucore.core.tensor import Tensor
from gpucore.core.units import parse_size
from gpucore.registry import pick
from gpucore.search import Index

_WIDTH, _VECTOR = 4096, 384  # of a weight matrix, and of a vector to search for
_SMALLEST = 1 << 20
_ROUNDS, _PATIENCE = 20, 0.4  # the most calls that one figure takes, and about the most seconds
_PROMPT = 256  # tokens

# Each thread reads 8 pieces of 16 bytes, a whole grid apart, and keeps the largest word.
_READ = """
KERNEL void read_all(GLOBAL const int4* pieces, GLOBAL int* largest, int threads) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x, most = 0;
    if (thread >= threads) return;
    for (int step = 0; step < 8; step++) {
        int4 piece = pieces[step * threads + thread];
        most = max(max(most, max(piece.x, piece.y)), max(piece.z, piece.w));
    }
    if (most == 0x7fffffff) *largest = most;
}"""


@attrs.frozen
class Figure:
    job: str
    value: float
    unit: str
    limit: float | None = None  # in the same unit

    @property
    def share(self) -> float | None:
        return self.limit and self.value / self.limit


class Measurements:
    """The jobs for one device."""

    def __init__(self, info: DeviceInfo, size: str | None) -> None:
        self._info, self._on_cpu, self._rng = info, info.kind == "cpu", np.random.default_rng(0)
        usual = min(256 << 20 if self._on_cpu else 1 << 30, info.memory // 8)
        self._size = (usual if size is None else parse_size(size)) // _SMALLEST * _SMALLEST
        if not _SMALLEST <= self._size <= 8 << 30:
            raise InvalidArgument(f"the size must be from 1MiB to 8GiB, not {size}")
        self._bandwidth: float | None = None  # GB/s

    @functools.cached_property
    def _device(self) -> Device:
        return pick(self._info.id)

    def memory(self) -> Iterator[Figure]:
        if speed := self._reading(self._size):
            self._bandwidth = speed / 1e9
            yield Figure("Read memory", self._bandwidth, "GB/s")

    def _reading(self, nbytes: int) -> float | None:
        """Bytes a second of a pass that only reads, which limits search and decoding. Caches favour a small one."""
        device, words = self._device, self._random(nbytes // 128 * 32).view(np.int32)
        words[-1] = mark = np.iinfo(np.int32).max
        if self._on_cpu:
            with ThreadPoolExecutor(self._info.units) as threads:
                parts = np.array_split(words, self._info.units)
                seconds = self._time(lambda: _expect(max(threads.map(np.max, parts)) == mark, "reading"))
        elif device.supports(Feature.KERNELS):
            x, largest, count = device.asarray(words), device.zeros(1, np.int32), len(words) // 32
            kernel = Kernel(_READ)
            seconds = self._time(lambda: kernel(x, largest, count, threads=count), repeat=8)
            _expect(largest.numpy()[0] == mark, "reading")
        else:
            return None
        return words.nbytes / seconds

    def copies(self) -> Iterator[Figure]:
        """Ordinary arrays, against pinned ones, which move at the speed of the bus."""
        if self._on_cpu:
            return
        values = self._random(self._size // 4)
        x, pinned, back = self._device.empty(len(values)), self._device.pinned(len(values)), np.empty_like(values)
        pinned[:] = values
        for job, copy, array in [("Copy to the device", x.write, values), ("Copy to the host", x.numpy, back)]:
            limit, ours = (values.nbytes / self._time(functools.partial(copy, a)) / 1e9 for a in (pinned, array))
            yield Figure(job, ours, "GB/s", limit)
        _expect(np.array_equal(back, values), "copying")

    def launches(self) -> Iterator[Figure]:
        values = self._random(1024)
        x, out = self._device.asarray(values), self._device.empty(1024)
        seconds = self._time(lambda: ops.add(x, x, out=out), repeat=200)
        _expect(np.array_equal(out.numpy(), 2 * values), "adding")
        yield Figure("Launch a small op", seconds * 1e6, "µs")

    def search(self) -> Iterator[Figure]:
        """Its limit is one read of what an index keeps beside the vectors: the small copy that screens them."""
        vectors = self._random(self._size // 4 // _VECTOR, _VECTOR)
        before = self._device.memory().used
        index, query = Index(vectors, "dot", self._device), self._random(_VECTOR)
        screened = self._device.memory().used - before - vectors.nbytes
        screened = screened if screened > len(vectors) else vectors.nbytes
        seconds = self._time(lambda: index.search(query))
        _expect(_close(index.search(query)[0], -np.sort(-(vectors @ query))[:10], 1e-4), "searching")
        limit = (speed := self._reading(screened)) and speed / screened
        yield Figure(f"Search {len(vectors):,} × {_VECTOR}", 1 / seconds, "queries/s", limit)

    def layers(self) -> Iterator[Figure]:
        """A language model's matrices, in Q4_K. A token reads each once, and a prompt is bound by arithmetic."""
        device, row_bytes = self._device, dtypes.q4_k.nbytes((1, _WIDTH))
        rows = min(self._size // row_bytes // 64 * 64, 7 * _WIDTH)
        blocks = np.resize(first := quants.random_blocks(dtypes.q4_k, (64, _WIDTH), self._rng, 0.02), (rows, row_bytes))
        weights = [ops.prepare(device.asarray(blocks, dtypes.q4_k)) for _ in range(self._size // blocks.nbytes)]

        def time_of(tokens: int, weights: list[ops.Weight]) -> float:
            values = self._random(tokens, _WIDTH)
            x = device.asarray(values)
            out: Tensor = ops.linear(x, (weights[0],))
            with device.record() as graph:
                for weight in weights:
                    ops.linear(x, (weight,), out=out)
            seconds = self._time(graph.replay)
            _expect(_close(out.numpy()[:, -64:], values @ quants.dequantize(dtypes.q4_k, first).T, 0.03), "multiplying")
            return seconds

        speed = len(weights) * blocks.nbytes / time_of(1, weights) / 1e9
        yield Figure("Decode a token, 4-bit weights", speed, "GB/s", self._bandwidth)
        if self._on_cpu:  # a GPU's share of work would take many seconds
            weights = [ops.prepare(device.asarray(blocks[: _WIDTH // 4], dtypes.q4_k))]
        products = 2 * _PROMPT * _WIDTH * sum(weight.shape[0] for weight in weights)
        yield Figure(
            f"Prompt of {_PROMPT} tokens, 4-bit weights", products / time_of(_PROMPT, weights) / 1e9, "GFLOP/s"
        )

    def _random(self, *shape: int) -> Array:
        values = self._rng.random(shape, np.float32)
        values -= 0.5
        return values

    def _time(self, call: Callable[[], object], repeat: int = 1) -> float:
        """The fastest round. The first two may compile or record, so they do not use up the patience."""
        times: list[float] = []
        while len(times) < _ROUNDS and sum(times[2:]) < _PATIENCE:
            started = time.perf_counter()
            for _ in range(repeat):
                call()
            self._device.synchronize()
            times.append(time.perf_counter() - started)
        return min(times) / repeat


def _close(ours: Array, wanted: Array, tolerance: float) -> bool:
    return bool(np.linalg.norm(ours - wanted) <= tolerance * np.linalg.norm(wanted))


def _expect(right: bool, action: str) -> None:
    if not right:
        raise ValidationFailed(f"{action} gave a wrong result; run gpucore doctor")


JOBS: dict[str, Callable[[Measurements], Iterator[Figure]]] = {
    name: getattr(Measurements, name) for name in ("memory", "copies", "launches", "search", "layers")
}
