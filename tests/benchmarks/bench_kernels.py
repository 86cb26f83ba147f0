"""Portable kernels on the CPU backend, beside the same source on PoCL and the same loops in parallel Numba."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import attrs
import numba
import numpy as np
from harness import Row, best, seconds
from numba import prange

import gpucore
from gpucore_cpu.native import thread_count

SOURCE, MORE = (Path(__file__).with_name(name) for name in ("kernels.cu", "more_kernels.cu"))
OUT = object()  # stands for the result among a job's arguments
F32 = np.float32
parallel = numba.njit(parallel=True, error_model="numpy", fastmath={"contract"})


@attrs.frozen
class Job:
    arguments: tuple
    out: np.ndarray  # zeros
    launch: dict
    loops: Callable | None = None  # in Numba, with the kernel's parameters
    wanted: np.ndarray | None = None  # if not what the loops give
    wrong: float = 0  # the share of results that rounding may change beyond recognition
    source: Path = SOURCE


@parallel
def saxpy(a, x, y, out, n):
    for i in prange(n):
        out[i] = F32(a) * x[i] + y[i]


@parallel
def heat(now, out, width, height):
    for y in prange(1, height - 1):
        for x in range(1, width - 1):
            around = now[y, x - 1] + now[y, x + 1] + now[y - 1, x] + now[y + 1, x]
            out[y, x] = now[y, x] + F32(0.2) * (around - F32(4) * now[y, x])


@parallel
def blur(image, weights, out, width, height, radius):
    for y in prange(height):
        for x in range(width):
            total = F32(0)
            for dy in range(-radius, radius + 1):
                for dx in range(-radius, radius + 1):
                    column, row = min(max(x + dx, 0), width - 1), min(max(y + dy, 0), height - 1)
                    total += image[row, column] * weights[dy + radius, dx + radius]
            out[y, x] = total


@parallel
def mandelbrot(out, width, height, limit):
    for y in prange(height):
        for x in range(width):
            cr, ci = F32(3) * F32(x) / F32(width) - F32(2), F32(3) * F32(y) / F32(height) - F32(1.5)
            zr, zi, steps = F32(0), F32(0), 0
            while steps < limit and zr * zr + zi * zi < F32(4):
                zr, zi, steps = zr * zr - zi * zi + cr, F32(2) * zr * zi + ci, steps + 1
            out[y, x] = steps


@parallel
def collatz(out, n):
    for i in prange(n):
        value, steps = np.int64(i) + 1, 0
        while value != 1:
            value, steps = value >> 1 if value & 1 == 0 else 3 * value + 1, steps + 1
        out[i] = steps


@parallel
def black_scholes(spot, strike, years, out, n):
    for i in prange(n):
        rate, volatility, half, root = F32(0.02), F32(0.3), F32(0.5), F32(0.70710678)
        spread = volatility * math.sqrt(years[i])
        d = (math.log(spot[i] / strike[i]) + (rate + half * volatility * volatility) * years[i]) / spread
        first, second = half + half * math.erf(d * root), half + half * math.erf((d - spread) * root)
        out[i] = spot[i] * first - strike[i] * math.exp(-rate * years[i]) * second


@parallel
def gravity(bodies, out, n):
    for i in prange(n):
        x = y = z = F32(0)
        for j in range(n):
            dx, dy, dz = bodies[j, 0] - bodies[i, 0], bodies[j, 1] - bodies[i, 1], bodies[j, 2] - bodies[i, 2]
            inverse = F32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + F32(0.01))
            strength = bodies[j, 3] * inverse * inverse * inverse
            x, y, z = x + dx * strength, y + dy * strength, z + dz * strength
        out[i, 0], out[i, 1], out[i, 2] = x, y, z


@parallel
def histogram(x, out, n):
    """Numba has no atomics, so each thread counts on its own."""
    parts = np.zeros((8, 256), np.int32)
    for part in prange(8):
        for value in x[part * n // 8 : (part + 1) * n // 8]:
            parts[part, np.int32(value * F32(256))] += 1
    out += parts.sum(0).astype(np.int32)


def jobs():
    rng, n, side = np.random.default_rng(0), 1 << 22, 2048
    x, y, z = (rng.random(n, F32) for _ in range(3))
    image, line, plane = x.reshape(side, side), {"threads": n}, {"threads": (side, side), "block": (16, 16)}
    a, b, bodies = image[:512, :512].copy(), image[-512:, :512].copy(), x[: 4 * 4096].reshape(-1, 4)
    weights, small, octets = rng.random((5, 5), F32), {"threads": (512, 512)}, rng.integers(0, 256, n, np.uint8)
    return {
        "saxpy": Job((2.0, x, y, OUT, n), np.zeros_like(x), line, saxpy),
        "heat": Job((image, OUT, side, side), np.zeros_like(image), plane, heat),
        "blur": Job((image, weights, OUT, side, side, 2), np.zeros_like(image), plane, blur),
        "mandelbrot": Job((OUT, 512, 512, 256), np.zeros((512, 512), np.int32), small, mandelbrot, wrong=0.01),
        "collatz": Job((OUT, 1 << 18), np.zeros(1 << 18, np.int32), {"threads": 1 << 18}, collatz),
        "black_scholes": Job((x + 1, y + 1, z + 0.25, OUT, n), np.zeros_like(x), line, black_scholes),
        "gravity": Job((bodies, OUT, 4096), np.zeros_like(bodies), {"threads": 4096}, gravity),
        "tiled_matmul": Job((a, b, OUT, 512), np.zeros_like(a), small, wanted=a @ b),
        "transpose": Job(
            (image, OUT, side), np.zeros_like(image), {"grid": (64, 64), "block": (32, 8)}, wanted=image.T
        ),
        "tree_sum": Job((x, OUT, n), np.zeros(n // 256, F32), line, wanted=x.reshape(-1, 256).sum(1)),
        "shared_histogram": Job((octets, OUT, n), np.zeros(256, np.uint32), {"grid": 120}, wanted=np.bincount(octets)),
        "histogram": Job((x, OUT, n), np.zeros(256, np.int32), line, histogram),
    }


def untuned_jobs():
    rng, n = np.random.default_rng(0), 1 << 22
    x, pixels, cube = rng.standard_normal(n, F32), rng.integers(0, 256, (2048, 2048), np.uint8), rng.random([128] * 3)
    matrix, signal = x.reshape(-1, 512), rng.random(1024)

    def inside(array):
        return np.pad(array[(slice(1, -1),) * array.ndim], 1)

    def beside(array, axis, sign=1):
        return np.roll(array, -1, axis) + sign * np.roll(array, 1, axis)

    slopes = [beside(pixels.astype(int), axis, -1) for axis in (0, 1)]
    edges = inside(np.hypot(*(2 * slope + beside(slope, 1 - axis) for axis, slope in enumerate(slopes))))
    states, hits = np.arange(1 << 16, dtype=np.uint32) * np.uint32(2654435761), 0
    for _ in range(256):
        states = states * np.uint32(1664525) + np.uint32(1013904223)
        hits += np.count_nonzero((states >> 17) ** 2 + (states >> 2 & 32767) ** 2 < 1 << 30)
    curvature = inside(sum(beside(cube, axis) for axis in range(3)) - 6 * cube)
    shares = np.exp(matrix) / np.exp(matrix).sum(1, keepdims=True)
    cases = {
        "sobel": ((pixels, OUT, 2048, 2048), (2048, 2048), F32(edges)),
        "laplace": ((cube, OUT, 128), cube.shape, curvature),
        "darts": ((OUT, 256), 1 << 16, np.uint64([hits])),
        "fourier": ((signal, OUT, 1024), 1024, np.fft.fft(signal).view(np.float64)),
        "warp_softmax": ((matrix, OUT, 512), 32 * len(matrix), shares),
        "bitonic": ((x[: 1 << 20], OUT), 1 << 20, np.sort(x[: 1 << 20].reshape(-1, 256))),
        "select_positive": ((x, np.zeros(n, np.int32), OUT, n), n, np.int32([(x > 0).sum()])),
    }
    return {
        name: Job(arguments, np.zeros_like(wanted), {"threads": threads}, wanted=wanted, source=MORE)
        for name, (arguments, threads, wanted) in cases.items()
    }


def check(name, got, wanted, wrong):
    close = np.isclose(got, wanted, rtol=1e-4, atol=1e-5 * np.abs(wanted).max())
    assert (~close).mean() <= wrong, f"{name} is wrong in {(~close).sum()} of {close.size} places"


def on_device(name, job, device, wanted):
    """A call that runs the job and waits for it, after one run whose result is checked."""
    kernel, out = gpucore.Kernel.from_file(job.source, name), device.asarray(job.out)
    arguments = [out if each is OUT else device.asarray(each) if np.ndim(each) else each for each in job.arguments]

    def run():
        kernel(*arguments, **job.launch)
        device.synchronize()

    run()
    check(f"{name} on {device.id}", out.numpy(), wanted, job.wrong)
    return run


def compare(name, job, device, pocl):
    """Seconds for gpucore, PoCL and Numba."""
    calls, wanted = {}, job.wanted
    if job.loops:
        out = job.out.copy()
        calls["Numba"] = lambda: job.loops(*(out if each is OUT else each for each in job.arguments))
        calls["Numba"]()
        wanted = out.copy()
    calls |= {peer: on_device(name, job, each, wanted) for peer, each in [("", device), ("PoCL", pocl)] if each}
    return dict(zip(calls, best(*calls.values(), repeat=3, rounds=3), strict=True))


def rows(device, peers):
    if device.backend != "cpu":
        return
    numba.set_num_threads(min(thread_count(), numba.config.NUMBA_NUM_THREADS))
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loopvec")  # PoCL's own default, which our backend replaces
    found = [info.id for info in gpucore.devices() if peers and (info.backend, info.kind) == ("opencl", "cpu")]
    pocl = gpucore.pick(found[0]) if found else None
    yield from group("Kernels", jobs(), device, pocl, target=4)
    yield from group("Untuned kernels", untuned_jobs(), device, pocl, target=None)
    yield from launches(device)


def group(title, named_jobs, device, pocl, target):
    timings = []
    for name, job in named_jobs.items():
        times = {peer: 1e3 * taken for peer, taken in compare(name, job, device, pocl).items()}
        timings.append(times)
        yield Row(f"Kernel {name}", "ms", times[""], None, "PoCL", times.get("PoCL"), 1)
        if job.loops:
            yield Row(f"Kernel {name}", "ms", times[""], None, "Numba", times["Numba"], 0.67)
    if pocl:
        ours, theirs = (statistics.geometric_mean(times[peer] for times in timings) for peer in ("", "PoCL"))
        yield Row(f"{title}, geometric mean", "ms", ours, None, "PoCL", theirs, target)


FIRST_LAUNCH = """
import sys, time, numpy as np, gpucore
cpu = gpucore.pick("cpu")
a, out = cpu.asarray(np.ones((64, 64), np.float32)), cpu.zeros((64, 64))
started = time.perf_counter()
gpucore.Kernel.from_file(sys.argv[1], "tiled_matmul")(a, a, out, 64, threads=(64, 64))
print(time.perf_counter() - started)
assert (out.numpy() == 64).all()
"""


def launches(device):
    def first_launch():
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-P", "-c", FIRST_LAUNCH, SOURCE]
            return float(subprocess.check_output(command, env=os.environ | {"GPUCORE_CACHE_DIR": empty}))

    yield Row("A kernel's first launch, with an empty cache", "s", min(first_launch() for _ in range(3)), 1.5)
    kernel, x, out = gpucore.Kernel.from_file(SOURCE, "saxpy"), device.asarray(np.ones(256, F32)), device.zeros(256)
    taken = seconds(lambda: kernel(2.0, x, x, out, 256, threads=256), repeat=5000)
    assert (out.numpy() == 3).all()
    yield Row("A later launch", "µs", 1e6 * taken, 6)
