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
def test_a_bad_launch_names_its_fault_before_anything_runs(driver_device, launch, error, text):
    x = driver_device.asarray(np.ones(8, np.float32))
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


def test_a_device_without_kernels_says_what_to_pick(mock):
    x = mock.zeros(4)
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
        Kernel('#include "bad.cuh"\nKERNEL void k() {}', include_dirs=[tmp_path]).load(kernel_device)


def test_native_source_runs_on_its_own_backend_alone(kernel_device):
    sources = {
        "opencl": "__kernel void one(__global int* x, const int v) { x[get_global_id(0)] = v; }",
        "cuda": """
            #include <cuda_fp16.h>
            __global__ void __launch_bounds__(32) one(int* __restrict__ x, const int v) {
                extern __shared__ __half staged[];
                staged[threadIdx.x] = [=] { return v; }();
                x[threadIdx.x] = staged[threadIdx.x];
            }""",
    }
    x, shared = kernel_device.zeros(3, np.int32), 4 if kernel_device.backend == "cuda" else 0
    for backend, source in sources.items():
        if backend == kernel_device.backend:
            Kernel(source)(x[1:], 4, grid=1, block=2, shared=shared)
            assert x.numpy().tolist() == [0, 4, 4]
        else:
            with pytest.raises(gpucore.FeatureNotSupported, match=r"OpenCL C|line 5: .*\na lambda is outside"):
                Kernel(source)(x, 4, grid=1, block=2, shared=4)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Kernel("int x;"), "has no kernel"),
        (lambda: Kernel("KERNEL void a() {} KERNEL void b() {}"), "a, b; choose one"),
        (lambda: Kernel(SCALE, "scales").parameters, "did you mean 'scale'"),
        (lambda: Kernel('#include "absent.cuh"'), "line 1: absent.cuh is not in"),
        (lambda: Kernel.from_file("absent.cu"), "absent.cu"),
        (lambda: Kernel("KERNEL void k(GLOBAL T* x) {}").parameters, "`T` is not defined"),
        (lambda: Kernel("KERNEL void k(struct Pair p) {}").parameters, "struct Pair p"),
        (lambda: Kernel("KERNEL void k(GLOBAL float** p) {}").parameters, "cannot be given"),
        (lambda: Kernel(SCALE, constants={"A": "1\n#error"}), "one line of C"),
        (lambda: Kernel(SCALE, constants={"A": 1e300}), "finite float32"),
        (lambda: Kernel("#define T T T\nKERNEL void k(T x) {}").parameters, "expected"),
        (lambda: Kernel(SCALE, constants={"A B": 1}), "cannot name a constant"),
        (lambda: Kernel(SCALE, constants=3), "constants must be a dict"),
    ],
)
def test_source_that_cannot_be_used_says_why(make, text):
    with pytest.raises(gpucore.Error, match=text):
        make()


@pytest.mark.parametrize(
    "head",
    [
        "KERNEL\nvoid\nk (GLOBAL float*x,// a, (b\n  unsigned long int n , bool on)",
        "KERNEL void k(GLOBAL float x[], long int n, const bool on)",
        "KERNEL void __launch_bounds__(64, 1) k(GLOBAL float* __restrict__ x, int n __attribute__((unused)), int on)",
        "#define OUT GLOBAL real*\n#define real\tfloat // why\nKERNEL MAX_THREADS(64) void k(OUT x, short n, int on)",
        "typedef GLOBAL float *floats;\ntypedef const int count;\nKERNEL void k(floats x, count n, count on)",
    ],
)
def test_a_signature_is_read_as_people_write_it(kernel_device, head):
    helpers = """
        __device__ float twice(float x) { return 2 * x; }
        __device__ inline int twice(int x) { return 2 * x; }
        static __device__ __forceinline__ float next(float x) { return x + twice(1); }
    """
    body = "{ __shared__ float held[1]; held[0] = next(twice((float)n)); if (on) x[0] = held[0]; }"
    x, kernel = kernel_device.zeros(3), Kernel(f"{helpers}\n{head}{body}")
    kernel(x[1:], np.int8(3), np.True_ if "bool" in head else 1, grid=np.int64(1), block=1, shared=np.int64(0))
    kernel(x[2:], 3, False, grid=1, block=1)
    assert x.numpy().tolist() == [0, 8, 0]


def test_a_cuda_signature_is_read_in_any_order():
    kernel = Kernel(
        "using real = double; using n = int;\nvoid __global__ k(const real* x, unsigned long long int n) {}"
    )
    assert [(each.name, each.dtype) for each in kernel.parameters] == [("x", "float64"), ("n", "uint64")]


def test_the_source_cannot_silently_override_a_constant(kernel_device):
    body = "KERNEL void k(GLOBAL T* x) { store(x, 0, 1); }"
    x = kernel_device.zeros(2, np.float16)
    with pytest.raises(gpucore.CompileFailed, match="within #ifndef T"):
        Kernel(f"#define T float\n{body}", constants={"T": np.float16})(x, grid=1, block=1)
    Kernel(f"#ifndef T\n#define T float\n#endif\n{body}", constants={"T": np.float16})(x, grid=1, block=1)
    assert x.numpy().tolist() == [1, 0]


def test_one_folder_one_option_and_a_devices_name_need_no_wrapping(kernel_device, tmp_path):
    (tmp_path / "value.cuh").write_text("#define VALUE (A + B)")
    source = '#include "value.cuh"\nKERNEL void k(GLOBAL int* x) { x[0] = VALUE; }'
    kernel = Kernel(source, include_dirs=str(tmp_path), options="-DA=3 -DB=4")
    assert kernel.load(kernel_device.id) is kernel.load(kernel_device)
    kernel(x := kernel_device.zeros(1, np.int32), grid=1, block=1)
    assert x.numpy() == 7
    with pytest.raises(gpucore.InvalidArgument, match="leave out device="):
        kernel(x, grid=1, device=kernel_device.id)
