"""What a kernel keeps, shares and lets go of."""

import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

from gpucore import Kernel

PUT = "KERNEL void put(GLOBAL float* x) { x[0] = (T)1 / 2 + 1 / (float)Z; }"


def test_constants_that_differ_give_kernels_that_differ(kernel_device):
    put, x = Kernel(PUT, constants={"T": "int"}), kernel_device.zeros(1)

    def result(**constants):
        put.specialize(**constants)(x, grid=1, block=1)
        return x.numpy()[0]

    assert [result(Z=zero) for zero in (0.0, -0.0, np.float32(0), np.float32(-0.0))] == [np.inf, -np.inf] * 2
    assert [result(Z=1, T=kind) for kind in (np.int32, np.float32, "int", "float")] == [1, 1.5] * 2


def test_each_kind_of_constant_has_its_own_variant():
    put = Kernel(PUT)
    values = [
        1,
        1.0,
        "1.0",
        -1,
        0,
        0.0,
        -0.0,
        np.float16(0.1),
        np.float32(0.1),
        0.1,
        2**40,
        2**40 + 1,
        np.int8,
        np.uint8,
    ]
    assert len({put.specialize(Z=value).program.constants["Z"] for value in values}) == len(values)
    assert put.specialize(Z=-0.0) is put.specialize(Z=-0.0)
    assert put.specialize(A=1, B=2).program.constants != put.specialize(B=1, A=2).program.constants


def test_a_dropped_kernel_lets_go_of_its_code_even_with_a_launch_queued(kernel_device):
    x, loaded = kernel_device.zeros(1), []
    for z in (2, 4):
        put = Kernel(PUT, constants={"T": "int", "Z": z})
        put(x, grid=1, block=1)
        launcher = put.load(kernel_device)
        code = getattr(launcher, "module", None) or getattr(launcher, "program", launcher)
        loaded += [weakref.ref(put), weakref.ref(code)]
        del put, launcher, code
    gc.collect()
    assert [each() for each in loaded] == [None] * 4
    assert x.numpy() == 0.25


def test_a_graph_keeps_the_code_of_a_dropped_kernel(kernel_device):
    x = kernel_device.zeros(1)
    with kernel_device.record() as graph:
        Kernel(PUT, constants={"T": "int", "Z": 8})(x, grid=1, block=1)
    gc.collect()
    Kernel(PUT, constants={"T": "int", "Z": 2})(x, grid=1, block=1)
    graph.replay()
    assert x.numpy() == 0.125


def test_a_kernel_keeps_only_its_latest_variants():
    put = Kernel(PUT)
    variants = [weakref.ref(put.specialize(Z=z)) for z in range(300)]
    assert 0 < sum(each() is not None for each in variants) <= 64


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_comment_in_another_encoding(kernel_device, tmp_path, encoding):
    (tmp_path / "old.cu").write_bytes(
        "// 5 µs, © Müller\nKERNEL void k(GLOBAL int* x) { *x = 3; /* ± */ }".encode(encoding)
    )
    Kernel.from_file(tmp_path / "old.cu")(x := kernel_device.zeros(1, np.int32), grid=1, block=1)
    assert x.numpy() == 3


@pytest.mark.parametrize("name", ["name", "overlap", "checked", "parameters", "program", "constants"])
def test_a_kernel_takes_no_idle_assignment(name):
    with pytest.raises(AttributeError, match=name):
        setattr(Kernel(PUT), name, True)


LAUNCH = """
import sys, gpucore
source = "struct P { int a; }; __global__ void k(int* x, P p) { assert(p.a); *x = p.a; }"
x = gpucore.pick(sys.argv[1]).zeros(1, "int32")
gpucore.Kernel(source)(x, (7,), grid=1, block=1)
print(x.numpy()[0], any(name.startswith("gpucore.compiler.language") for name in sys.modules))
"""


def test_a_warm_cache_imports_no_parser(kernel_device, tmp_path):
    command, cache = [sys.executable, "-P", "-c", LAUNCH, kernel_device.id], {"GPUCORE_CACHE_DIR": str(tmp_path)}
    assert [subprocess.check_output(command, env=os.environ | cache, text=True) for _ in "ab"] == [
        "7 True\n",
        "7 False\n",
    ]


FORK = """
import os, sys, threading, gpucore
from gpucore.plugin import Toolchain

class Text(Toolchain):
    language, target, version = "opencl", "text", "1"
    def compile(self, source, options): return source.encode()

def build(n): gpucore.Kernel(f"KERNEL void k(float* x) {{ *x = erfinvf(*x) + {n}; }}").program.binary(Text())
def keep_building():
    for n in range(10**6): build(n)

threading.Thread(target=keep_building, daemon=True).start()
for n in range(5):
    if not (child := os.fork()):
        build(-1 - n), os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    cache = {"GPUCORE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-P", "-c", FORK], env=os.environ | cache, check=True, timeout=100)
