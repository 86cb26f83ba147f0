"""The jobs of `gpucore bench`: what gpucore makes of a device, each beside what limits it."""

import functools
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from gpucore import ops
from gpucore.cli import limits
from gpucore.cli.stopwatch import expect, expect_close, fastest, noise
from gpucore.core import dtypes, quants
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import InvalidArgument
from gpucore.core.features import Feature
from gpucore.core.info import DeviceInfo
from gpucore.core.tensor import Tensor
from gpucore.core.units import format_size, parse_size
from gpucore.registry import pick
from gpucore.search import Index

_WIDTH, _VECTOR = 4096, 384  # of a weight matrix, and of a vector to search for
_SMALLEST = 1 << 20  # bytes
_PROMPT = 256  # tokens
_LAUNCHES = 200  # a round, over which the one wait at its end is spread


@attrs.frozen
class Figure:
    job: str
    value: float
    unit: str
    limit: float | None = None  # in the same unit
    limited_by: str = ""  # what was measured for the limit, or why nothing was

    @property
    def share(self) -> float | None:
        """None if the job beat what was measured, since the true limit is then unknown."""
        return self.value / self.limit if self.limit and self.value <= self.limit else None


class Measurements:
    """The jobs for one device."""

    def __init__(self, info: DeviceInfo, size: str | None) -> None:
        self._info, self._on_cpu = info, info.kind == "cpu"
        usual = min(256 << 20 if self._on_cpu else 1 << 30, info.memory // 8)
        self._size = (usual if size is None else parse_size(size)) // _SMALLEST * _SMALLEST
        if not _SMALLEST <= self._size <= 8 << 30:
            raise InvalidArgument(f"the size must be from 1MiB to 8GiB, not {size}")
        self._bandwidth: float | None = None  # GB/s
        self._arithmetic: tuple[float | None, str] = None, ""  # GFLOP/s, and what gave them

    @functools.cached_property
    def _device(self) -> Device:
        return pick(self._info.id)

    def memory(self) -> Iterator[Figure]:
        if speed := limits.reading(self._device, self._size):
            self._bandwidth = speed / 1e9
            yield Figure("Read memory", self._bandwidth, "GB/s")

    def arithmetic(self) -> Iterator[Figure]:
        if measured := limits.arithmetic(self._device, self._size):
            speed, how = measured
            self._arithmetic = speed / 1e9, f"multiplying {how}"
            yield Figure(f"Multiply {how}", speed / 1e9, "GFLOP/s")

    def copies(self) -> Iterator[Figure]:
        """Ordinary arrays, against pinned ones, which move at the speed of the bus."""
        if self._on_cpu:
            return
        device, values = self._device, noise(self._size // 4)
        x, pinned, back = device.empty(len(values)), device.pinned(len(values)), np.empty_like(values)
        pinned[:] = values
        for job, copy, array in [("Copy to the device", x.write, values), ("Copy to the host", x.numpy, back)]:
            limit, ours = (values.nbytes / fastest(device, functools.partial(copy, a)) / 1e9 for a in (pinned, array))
            yield Figure(job, ours, "GB/s", limit, "the same from pinned memory")
        expect(np.array_equal(back, values), "copying")

    def launches(self) -> Iterator[Figure]:
        """A graph does the same work with no checks and no dispatch."""
        device, values = self._device, noise(1024)
        x, out = device.asarray(values), device.empty(1024)
        seconds = fastest(device, lambda: ops.add(x, x, out=out), _LAUNCHES)
        expect(np.array_equal(out.numpy(), 2 * values), "adding")
        with device.record() as graph:
            for _ in range(_LAUNCHES):
                ops.add(x, x, out=out)
        limit = _LAUNCHES / fastest(device, graph.replay)
        yield Figure("Launch a small op", 1 / seconds, "ops/s", limit, "the same from a graph")

    def search(self) -> Iterator[Figure]:
        """Its limit is one read of what an index keeps beside the vectors: the small copy that screens them."""
        device, vectors, query = self._device, noise(self._size // 4 // _VECTOR, _VECTOR), noise(_VECTOR)
        before = device.memory().used
        index = Index(vectors, "dot", device)
        screened = device.memory().used - before - vectors.nbytes
        screened = screened if screened > len(vectors) else vectors.nbytes
        speed = limits.reading(device, screened)
        limit = speed / screened if speed else None
        seconds = fastest(device, lambda: index.search(query))
        expect_close(index.search(query)[0], -np.sort(-(vectors @ query))[:10], 1e-4, "searching")
        job = f"Search {len(vectors):,} × {_VECTOR}"
        yield Figure(job, 1 / seconds, "queries/s", limit, f"reading the {format_size(screened)} that it scans")

    def decoding(self) -> Iterator[Figure]:
        """A token reads each of a language model's matrices once."""
        speed = self._products(dtypes.q4_k, 1, self._size) * dtypes.q4_k.nbytes((1, _WIDTH)) / _WIDTH / 1e9
        yield Figure("Decode a token, 4-bit weights", speed, "GB/s", self._bandwidth, "reading memory")

    def prompts(self) -> Iterator[Figure]:
        """These are bound by arithmetic. Kernels decode 4-bit weights to floats, but host code may use integers."""
        for dtype, bits in [(dtypes.float16, 16), (dtypes.q4_k, 4)]:
            # A GPU's share of work would take a processor many seconds.
            nbytes = min(self._size, dtype.nbytes((_WIDTH // 4, _WIDTH))) if self._on_cpu else self._size
            speed = 2 * self._products(dtype, _PROMPT, nbytes) / 1e9
            in_floats = not dtype.quantized or not self._device.supports(Feature.HOST_VIEW)
            limit = self._arithmetic if in_floats else (None, "unknown for integer products")
            yield Figure(f"Prompt of {_PROMPT} tokens, {bits}-bit weights", speed, "GFLOP/s", *limit)

    def _products(self, dtype: DType, tokens: int, nbytes: int) -> float:
        """Multiplications a second, as `linear` takes so many tokens through `nbytes` of weights."""
        device, (stored, decoded) = self._device, _some_rows(dtype)
        rows = min(nbytes // stored.nbytes * len(stored), 7 * _WIDTH)
        matrix = np.resize(stored, (rows, stored.shape[1]))
        weights = [ops.prepare(device.asarray(matrix, dtype)) for _ in range(nbytes // matrix.nbytes)]
        x = device.asarray(values := noise(tokens, _WIDTH))
        out: Tensor = ops.linear(x, (weights[0],))
        with device.record() as graph:
            for weight in weights:
                ops.linear(x, (weight,), out=out)
        seconds = fastest(device, graph.replay)
        expect_close(out.numpy()[:, -len(stored) :], values @ decoded.T, 0.03, "multiplying")
        return tokens * len(weights) * rows * _WIDTH / seconds


def _some_rows(dtype: DType) -> tuple[Array, Array]:
    """Random weights as they are stored, and as float32."""
    if dtype.quantized:
        blocks = quants.random_blocks(dtype, (64, _WIDTH), np.random.default_rng(0), 0.02)
        return blocks, quants.dequantize(dtype, blocks)
    rows = noise(64, _WIDTH, dtype=dtype)
    return rows, rows.astype(np.float32)


_ORDER = "memory", "arithmetic", "copies", "launches", "search", "decoding", "prompts"  # limits before their jobs
JOBS: dict[str, Callable[[Measurements], Iterator[Figure]]] = {name: getattr(Measurements, name) for name in _ORDER}
