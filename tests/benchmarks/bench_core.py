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
    x, out, scale = device.asarray(values), device.empty(1024), gpucore.Kernel(PORTABLE)
    raw, array, minus, count = cupy.RawKernel(NATIVE, "scale"), cupy.asarray(values), np.float32(-1), np.int32(1024)
    kernel = micros(lambda: scale(x, -1.0, 1024, threads=1024))
    op = micros(lambda: ops.add(x, x, out=out))
    with device.record() as graph:
        for _ in range(200):
            scale(x, -1.0, 1024, threads=1024)
    recorded = micros(graph.replay, 50) / 200
    assert np.array_equal(out.numpy(), 2 * values) and np.array_equal(x.numpy(), values)

    theirs = micros(lambda: raw((4,), (256,), (array, minus, count)))
    yield Row("Checked launch of a kernel", "µs", kernel, 8, "CuPy RawKernel", theirs)
    a, b = (torch.from_dlpack(tensor.copy()) for tensor in (x, out)) if torch else (None, None)
    yield Row("Checked launch of an op", "µs", op, 8, "torch add", torch and micros(lambda: torch.add(a, a, out=b)))
    yield Row("Launch in a recorded graph", "µs", recorded, 1.5)
    for nbytes, label in [(4 << 10, "4 KiB"), (4 << 20, "4 MiB")]:
        ours = micros(lambda n=nbytes: device.allocate(n).free())
        theirs = micros(lambda n=nbytes: cupy.empty(n, np.uint8))
        yield Row(f"Allocate and free {label}", "µs", ours, 3, "CuPy", theirs)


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
