import threading

import numpy as np
import pytest

import gpucore
from gpucore import Kernel

SCALE = """
KERNEL void scale(GLOBAL float* x, GLOBAL const float4* unused, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= a;
}"""
scale = Kernel(SCALE)


def freed(tensor):
    twin = tensor.copy()
    twin.free()
    return twin


@pytest.mark.parametrize(
    ("launch", "error", "text"),
    [
        (lambda x: scale(x, x, 2.0, threads=8), gpucore.InvalidArgument, "takes 4 arguments, not 3"),
        (lambda x: scale(np.ones(8, "f"), x, 2.0, 8, threads=8), gpucore.InvalidArgument, r"float\* x.*ndarray"),
        (lambda x: scale(None, x, 2.0, 8, threads=8), gpucore.InvalidArgument, r"float\* x.*NoneType"),
        (lambda x: scale(x.reinterpret("int32"), x, 2.0, 8, threads=8), gpucore.DtypeMismatch, "x` takes float32"),
        (lambda x: scale(x, freed(x), 2.0, 8, threads=8), gpucore.InvalidBuffer, "unused` was given a freed"),
        (lambda x: scale(x, x.to(gpucore.pick("cpu")), 2.0, 8, threads=8), gpucore.InvalidBuffer, "unused` is on cpu"),
        (lambda x: scale(x, x[1:], 2.0, 8, threads=8), gpucore.InvalidArgument, "unused` must start on a multiple"),
        (lambda x: scale(x, x, 2.0, 2**31, threads=8), gpucore.InvalidArgument, "int n` cannot hold 2147483648"),
        (lambda x: scale(x, x, 2.0, 8.5, threads=8), gpucore.InvalidArgument, "int n` cannot hold 8.5"),
        (lambda x: scale(x, x, 1e39, 8, threads=8), gpucore.InvalidArgument, "float a` cannot hold"),
        (lambda x: scale(x, x, "2", 8, threads=8), gpucore.InvalidArgument, "float a` cannot hold '2'"),
        (lambda x: scale(x, x, x, 8, threads=8), gpucore.InvalidArgument, "float a` cannot hold <Tensor"),
        (lambda x: scale(x, x, 2.0, 8), gpucore.InvalidArgument, "threads= or grid="),
        (lambda x: scale(x, x, 2.0, 8, threads=-1), gpucore.InvalidArgument, "threads="),
        (lambda x: scale(x, x, 2.0, 8, threads=[8]), gpucore.InvalidArgument, "threads="),
        (lambda x: scale(x, x, 2.0, 8, grid=1, block=0), gpucore.InvalidArgument, "block=0"),
        (lambda x: scale(x, x, 2.0, 8, grid=1, block=(128, 128)), gpucore.InvalidArgument, "block=.* impossible"),
        (lambda x: scale(x, x, 2.0, 8, grid=2**31), gpucore.InvalidArgument, "over the limit"),
        (lambda x: scale(x, x, 2.0, 8, grid=1, shared=1 << 30), gpucore.InvalidArgument, "shared="),
    ],
)
def test_a_bad_launch_names_its_fault_before_anything_runs(kernel_device, launch, error, text):
    x = kernel_device.asarray(np.ones(8, np.float32))
    with pytest.raises(error, match=text):
        launch(x)
    assert (x.numpy() == 1).all()


def test_no_threads_is_no_work(kernel_device):
    x = kernel_device.asarray(np.ones(8, np.float32))
    scale(x, x, 2.0, 8, threads=0)
    assert (x.numpy() == 1).all()


def test_threads_launch_one_kernel_with_their_own_arguments(kernel_device):
    tensors = [kernel_device.asarray(np.ones(4 * n, np.float32)) for n in range(1, 5)]

    def work(x):
        for _ in range(100):
            scale(x, x, 2.0, x.size, threads=x.size)

    threads = [threading.Thread(target=work, args=[x]) for x in tensors]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert all((x.numpy() == 2.0**100).all() for x in tensors)


def test_a_device_without_kernels_says_what_to_pick():
    x = gpucore.pick("cpu").zeros(4)
    with pytest.raises(gpucore.FeatureNotSupported, match=r"pick\(require=\{Feature.KERNELS\}\)"):
        scale(x, x, 2.0, 4, threads=4)


def test_files_includes_and_constants(kernel_device, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "twice.cuh").write_text("#pragma once\nDEVICE float twice(float x) { return 2 * x; }\n")
    main = '#include "twice.cuh"\n#include "twice.cuh"\n// #include "absent.cuh", KERNEL void not_one() {}\n'
    main += "typedef T element;\nKERNEL void fill(GLOBAL element* const x /* out */) { store(x, 0, twice(1 - A)); }"
    (tmp_path / "fill é.cu").write_bytes(main.replace("\n", "\r\n").encode("utf-8-sig"))
    fill = Kernel.from_file(tmp_path / "fill é.cu", include_dirs=[tmp_path / "lib"], constants={"A": -2, "T": "float"})
    x, y = kernel_device.zeros(1), kernel_device.zeros(1, np.float16)
    fill(x, grid=1, block=1)
    fill.specialize(T=np.float16, A=0.25)(y, grid=1, block=1)
    assert (x.numpy(), y.numpy()) == (6, 1.5)


def test_a_compile_error_points_at_the_users_line(kernel_device, tmp_path):
    (tmp_path / "good.cuh").write_text("\n" * 9)
    (tmp_path / "bad.cuh").write_text("\nDEVICE int f() { return missing; }\n")
    body = "KERNEL void k(GLOBAL float* x,\n    GLOBAL int* y) {\n  x[0] = oops;\n}"
    with pytest.raises(gpucore.CompileFailed, match=r"source, line 4: x\[0\] = oops;"):
        Kernel(f'#include "good.cuh"\n{body}', include_dirs=[tmp_path]).load(kernel_device)
    with pytest.raises(gpucore.CompileFailed, match=r"bad.cuh, line 2: DEVICE int f"):
        Kernel(f'#include "bad.cuh"\n{body}', include_dirs=[tmp_path]).load(kernel_device)


def test_native_source_runs_on_its_own_backend_alone(kernel_device):
    sources = {
        "opencl": "__kernel void one(__global int* x, const int v) { x[get_global_id(0)] = v; }",
        "cuda": """
            #include <cuda_fp16.h>
            __global__ void __launch_bounds__(32) one(int* __restrict__ x, const int v) {
                extern __shared__ __half staged[];
                staged[threadIdx.x] = v;
                x[threadIdx.x] = staged[threadIdx.x];
            }""",
    }
    x, shared = kernel_device.zeros(3, np.int32), 4 if kernel_device.backend == "cuda" else 0
    Kernel(sources.pop(kernel_device.backend))(x[1:], 4, grid=1, block=2, shared=shared)
    assert x.numpy().tolist() == [0, 4, 4]
    with pytest.raises(gpucore.FeatureNotSupported, match="portable subset"):
        Kernel(*sources.values())(x, 4, threads=1)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Kernel("int x;"), "has no kernel"),
        (lambda: Kernel("KERNEL void a() {} KERNEL void b() {}"), "a, b; choose one"),
        (lambda: Kernel(SCALE, "scales").parameters, "did you mean 'scale'"),
        (lambda: Kernel('#include "absent.cuh"'), "line 1: absent.cuh is not in"),
        (lambda: Kernel.from_file("absent.cu"), "absent.cu"),
        (lambda: Kernel("KERNEL void k(GLOBAL T* x) {}").parameters, "If T is a constant"),
        (lambda: Kernel("KERNEL void k(struct Pair p) {}").parameters, "struct Pair p"),
        (lambda: Kernel("KERNEL void k(GLOBAL float** p) {}").parameters, "cannot be given"),
        (lambda: Kernel(SCALE, constants={"A": "1\n#error"}), "one line of C"),
        (lambda: Kernel(SCALE, constants={"A B": 1}), "cannot name a constant"),
    ],
)
def test_source_that_cannot_be_used_says_why(make, text):
    with pytest.raises(gpucore.Error, match=text):
        make()
