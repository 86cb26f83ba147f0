import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import gpucore
from gpucore_cpu import native
from gpucore_cpu.kernels import launcher, printing

DOUBLE = "__global__ void twice(float* x) { x[blockIdx.x * blockDim.x + threadIdx.x] *= 2; }"


def test_a_graph_replays_kernels_in_one_call_and_outlives_them(monkeypatch):
    cpu, kernel = gpucore.pick("cpu"), gpucore.Kernel(DOUBLE)
    x = cpu.asarray(np.ones(512, np.float32))
    with cpu.record() as graph:
        kernel(x, threads=512)
        kernel(x, threads=256)
    del kernel
    gc.collect()
    gpucore.Kernel(DOUBLE).load(cpu)  # which unloads what has been dropped
    calls, run = [], native.tasks.run
    monkeypatch.setattr(native.tasks, "run", lambda frames, count: calls.append(count) or run(frames, count))
    graph.replay()
    assert calls == [2] and x.numpy().tolist() == [4] * 256 + [2] * 256


def test_dropped_kernels_are_unloaded():
    gpucore.Kernel(DOUBLE).load("cpu")
    gc.collect()
    engines = list(launcher._dropped)
    gpucore.Kernel(DOUBLE).load("cpu")
    assert engines and all(engine.closed for engine in engines)


def test_a_warm_cache_needs_no_compiler_and_a_cold_one_no_other_program(tmp_path):
    code = f"""import sys, gpucore
x = gpucore.pick("cpu").asarray([1.0] * 64, "float32")
gpucore.Kernel({DOUBLE!r})(x, grid=1, block=64)
print(x.numpy().sum(), {{"gpucore.compiler.tree", "gpucore_cpu.kernels.ssa"}} & set(sys.modules))"""
    environment = os.environ | {"GPUCORE_CACHE_DIR": str(tmp_path), "PATH": ""}
    cold, warm = (subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True) for _ in "12")
    assert cold.startswith("128.0 {'gpucore") and warm.strip() == "128.0 set()"


def test_printf_formats_as_c_does_and_counts_what_it_drops(run, capsys, monkeypatch):
    source = """__global__ void talk(int n) {
        if (threadIdx.x < n) printf("%3d|%#o|%x|%.2f|%c|%lld%%\\n", threadIdx.x, 8, -1, 0.5f, 'a', -1ll << 40);
    }"""
    run(source, 2, grid=1, block=64)
    assert capsys.readouterr().out == "".join(f"  {i}|010|ffffffff|0.50|a|-1099511627776%\n" for i in range(2))
    monkeypatch.setattr(printing, "CAPACITY", 24)
    run(source, 10, grid=1, block=64)
    *lines, note = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and note.startswith("[7 more calls")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("__shared__ float big[1 << 20]; x[0] = big[threadIdx.x];", "4,194,304 bytes of shared memory"),
        ("f9(x);", "too long"),
    ],
)
def test_what_is_too_big_is_refused(monkeypatch, body, message):
    monkeypatch.setattr("gpucore_cpu.kernels.translation._MAX_STATEMENTS", 500)
    helpers = "".join(f"__device__ void f{n + 1}(float* x) {{ f{n}(x); f{n}(x); }}\n" for n in range(9))
    source = f"__device__ void f0(float* x) {{ x[0] += 1; }}\n{helpers}__global__ void k(float* x) {{ {body} }}"
    with pytest.raises(gpucore.CompileFailed, match=message):
        gpucore.Kernel(source).load("cpu")
