"""What a device's hardware allows, measured with work that does nothing else. None where there is no way to tell."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpucore import ops
from gpucore.cli.stopwatch import expect, expect_close, fastest, noise
from gpucore.compiler.kernel import Kernel
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.features import Feature

_LINE = 16  # words in a processor's cache line
_TURN = 64 << 20  # bytes that a thread reads at the least, beside which waking it takes no time
_MARK = np.iinfo(np.int32).max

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

# Each thread counts in 4 chains of multiply-adds that do not wait for one another.
_STEPS = 4096  # beside which a launch and one store take no time
_COUNT = """
KERNEL void count_up(GLOBAL float* totals, float one) {
    float a = 0, b = 1, c = 2, d = 3;
#pragma unroll 64
    for (int step = 0; step < STEPS; step++) {
        a = fmaf(a, one, one), b = fmaf(b, one, one), c = fmaf(c, one, one), d = fmaf(d, one, one);
    }
    totals[thread_index()] = a + b + c + d - 6;
}"""


def reading(device: Device, nbytes: int) -> float | None:
    """Bytes a second of passes over so many bytes. Caches favour few, as they do for any job of that size."""
    words = noise(nbytes // 128 * 32).view(np.int32)
    words[-_LINE] = _MARK
    if device.info.kind == "cpu":
        return words.nbytes / _read_on_the_host(device, words)
    if not device.supports(Feature.KERNELS):
        return None
    x, largest = device.asarray(words), device.zeros(1, np.int32)
    kernel, count = Kernel(_READ), len(words) // 32
    seconds = fastest(device, lambda: kernel(x, largest, count, threads=count), repeat=8)
    expect(largest.numpy()[0] == _MARK, "reading")
    return words.nbytes / seconds


def _read_on_the_host(device: Device, words: Array) -> float:
    """Seconds a pass. One word brings its whole line."""
    cores = device.info.units
    passes = math.ceil(_TURN * cores / words.nbytes)
    parts = [np.broadcast_to(part, (passes, len(part))) for part in np.array_split(words[::_LINE], cores)]
    with ThreadPoolExecutor(cores) as threads:
        return fastest(device, lambda: expect(max(threads.map(np.max, parts)) == _MARK, "reading")) / passes


def arithmetic(device: Device, nbytes: int) -> tuple[float, str] | None:
    """Floating-point operations a second, and what did them. No matrix takes over `nbytes`."""
    side = math.isqrt(nbytes // 4) // 64 * 64
    if device.info.kind == "cpu":
        return _multiply_on_the_host(device, min(side, 2048)), "float32 in NumPy's BLAS"
    if device.supports(Feature.TENSOR_CORES):
        return _multiply_halves(device, min(side, 4096)), "float16 on tensor cores"
    return (_count(device), "float32 in registers") if device.supports(Feature.KERNELS) else None


def _multiply_on_the_host(device: Device, side: int) -> float:
    a, b, out = noise(3, side, side)
    return 2 * side**3 / fastest(device, lambda: np.matmul(a, b, out=out))


def _multiply_halves(device: Device, side: int) -> float:
    a, b = noise(2, side, side, dtype=np.float16)
    left, right, out = device.asarray(a), device.asarray(b), device.empty(a.shape, a.dtype)
    seconds = fastest(device, lambda: ops.matmul(left, right, out=out), repeat=8)
    expect_close(out[-1].numpy(), a[-1].astype(np.float32) @ b, 0.01, "multiplying")
    return 2 * side**3 / seconds


def _count(device: Device) -> float:
    totals, kernel = device.zeros(8192 * device.info.units), Kernel(_COUNT, constants={"STEPS": _STEPS})
    seconds = fastest(device, lambda: kernel(totals, 1.0, threads=totals.size), repeat=8)
    expect(bool((totals.numpy() == 4 * _STEPS).all()), "counting")
    return 2 * 4 * _STEPS * totals.size / seconds
