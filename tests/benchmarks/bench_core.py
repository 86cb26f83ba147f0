"""Start-up, launches, allocation and copies."""

import importlib

import numpy as np
from harness import Row, process, seconds

import gpucore
from gpucore import ops

SCALE = "void scale(float* x, float a, int n) { int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) x[i] *= a; }"
PORTABLE = "KERNEL " + SCALE.replace("float*", "GLOBAL float*")
NATIVE = f'extern "C" __global__ {SCALE}'
OURS_FIRST = f"""
import gpucore, numpy as np
x = gpucore.pick("cuda").asarray(np.ones(4, "f"))
gpucore.Kernel({PORTABLE!r})(x, 2, 4, threads=4)
assert x.numpy()[3] == 2
"""
CUPY_FIRST = f"""
import cupy, numpy as np
x = cupy.asarray(np.ones(4, "f"))
cupy.RawKernel({NATIVE!r}, "scale")((1,), (4,), (x, np.float32(2), np.int32(4)))
assert x.get()[3] == 2
"""
LIGHT = "import numpy, gpucore, sys; assert not {'gpucore_cpu', 'numba', 'cupy', 'pyopencl'} & set(sys.modules)"


def rows(device, peers):
    ours, used, numpy = seconds(*map(process, [LIGHT, "from gpucore import pick", "import numpy"]), pick=min)
    yield Row("import gpucore, beyond NumPy", "ms", (ours - numpy) * 1e3, 50)
    yield Row("The same, with the core that loads on first use", "ms", (used - numpy) * 1e3)
    if device.backend == "cuda":
        torch = importlib.import_module("torch") if peers else None
        yield from start_up(peers)
        yield from launches(device, torch)
        yield from copies(device, torch)


def start_up(peers):
    theirs = seconds(process(CUPY_FIRST), rounds=2) if peers else None
    yield Row("Process start to first kernel result", "s", seconds(process(OURS_FIRST), rounds=3), 1.5, "CuPy", theirs)


def launches(device, torch):
    import cupy

    def micros(call, repeat=3000):
        return 1e6 * seconds(call, repeat=repeat, rounds=5, finish=cupy.cuda.runtime.deviceSynchronize)

    values = np.random.default_rng(0).standard_normal(1024, np.float32)
    x, scale = device.asarray(values), gpucore.Kernel(PORTABLE)
    raw, array, minus, count = cupy.RawKernel(NATIVE, "scale"), cupy.asarray(values), np.float32(-1), np.int32(1024)
    kernel = micros(lambda: scale(x, -1.0, 1024, threads=1024))
    with device.record() as graph:
        for _ in range(200):
            scale(x, -1.0, 1024, threads=1024)
    recorded = micros(graph.replay, 50) / 200
    assert np.array_equal(x.numpy(), values)

    theirs = micros(lambda: raw((4,), (256,), (array, minus, count)))
    yield Row("Checked launch of a kernel", "µs", kernel, 8, "CuPy RawKernel", theirs)
    yield from op_launches(device, torch, micros)
    yield Row("Launch in a recorded graph", "µs", recorded, 1.5)
    for nbytes, label in [(4 << 10, "4 KiB"), (4 << 20, "4 MiB")]:
        ours = micros(lambda n=nbytes: device.allocate(n).free())
        theirs = micros(lambda n=nbytes: cupy.empty(n, np.uint8))
        yield Row(f"Allocate and free {label}", "µs", ours, 3, "CuPy", theirs)


def op_launches(device, torch, micros):
    values = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    x, row, weights = device.asarray(values), device.asarray(values[0]), np.exp(values)
    same, half, sums = device.empty((32, 32)), device.empty((32, 32), np.float16), device.empty(32)
    a, b, c, d, e = (torch and torch.from_dlpack(tensor.copy()) for tensor in (x, row, same, half, sums))
    for name, ours, theirs, wanted in [
        ("add", lambda: ops.add(x, x, out=same), lambda: torch.add(a, a, out=c), 2 * values),
        ("add a row", lambda: ops.add(x, row, out=same), lambda: torch.add(a, b, out=c), values + values[0]),
        ("multiply", lambda: ops.multiply(x, 2.5, out=same), lambda: torch.mul(a, 2.5, out=c), 2.5 * values),
        ("cast", lambda: ops.cast(x, np.float16, out=half), lambda: d.copy_(a), values.astype(np.float16)),
        (
            "softmax",
            lambda: ops.softmax(x, out=same),
            lambda: torch.softmax(a, 1, out=c),
            (weights.T / weights.sum(1)).T,
        ),
        ("sum", lambda: ops.sum(x, 1, out=sums), lambda: torch.sum(a, 1, out=e), values.sum(1)),
    ]:
        np.testing.assert_allclose(ours().numpy(), wanted, atol=1e-5)
        yield Row(f"Checked launch of an op: {name}", "µs", micros(ours), 8, "torch", torch and micros(theirs))


def copies(device, torch):
    def rate(call):
        return values.nbytes / 1e9 / seconds(call, rounds=3)

    values = np.random.default_rng(0).integers(0, 2**62, 1 << 27)
    x = device.asarray(values)
    up, down = rate(lambda: device.asarray(values)), rate(x.numpy)
    assert np.array_equal(x.numpy(), values)
    theirs = torch and rate(lambda: torch.from_numpy(values).cuda())
    yield Row("1 GiB NumPy array to the device", "GB/s", up, 20, "torch", theirs)
    yield Row(
        "1 GiB back into a new array", "GB/s", down, 5, "torch", torch and rate(lambda: torch.from_dlpack(x).cpu())
    )
