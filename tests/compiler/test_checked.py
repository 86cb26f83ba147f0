"""Checked mode, and asserts."""

import numpy as np
import pytest

import gpucore
from gpucore import Kernel
from gpucore.compiler.checking import checking

FAULTS = """
__constant__ float TABLE[3] = {1, 2, 3};
struct Row { const float* at; };
__device__ float get(Row row, long long i) { return row.at[i]; }
KERNEL void faulty(float* x, OPTIONAL const float* y, int kind, long long i) {
    __shared__ float tile[4][8];
    extern __shared__ float pool[];
    float own[5] = {}, *middle = x + 4;
    if (threadIdx.x != 2 || blockIdx.x != 1) return;
    switch (kind) {
    case 0: x[i] = 1; break;
    case 1: x[0] = get({y}, i); break;
    case 2: middle[i]++; break;
    case 3: tile[1][i] = 1; break;
    case 4: x[0] = own[i]; break;
    case 5: pool[i] = 1; break;
    case 6: x[0] = TABLE[i]; break;
    case 7: atomicAdd(x + i, 1); break;
    case 8: store4(x, i, make_float4(1, 1, 1, 1)); break;
    case 9: x[0] = ((const float4*)(y + i))->x; break;
    case 10: while (x[i] != 5) i++;
    }
}"""
faulty = Kernel(FAULTS, checked=True)


@pytest.mark.parametrize(
    ("kind", "index", "text"),
    [
        (0, 8, "index 8 is out of bounds for `x`, which has 8 elements"),
        (0, 2**62, r"index \d+ is out of bounds for `x`"),
        (1, -1, "index -1 is out of bounds for `y`, which has 6 elements"),
        (2, -5, "index -1 is out of bounds for `x`"),
        (3, 8, r"index 8 is out of bounds for `tile\[\]`, which has 8"),
        (4, 5, "index 5 is out of bounds for `own`, which has 5"),
        (5, 10, "index 10 is out of bounds for `pool`, which has 10"),
        (6, 3, "index 3 is out of bounds for `TABLE`, which has 3"),
        (7, 8, "index 8 is out of bounds for `x`"),
        (8, 8, "index 8 is out of bounds for `x`"),
        (9, 1, "the access at byte 4 of `y` must be aligned to 16 bytes"),
        (10, 0, "index 8 is out of bounds for `x`"),
    ],
)
def test_a_bad_access_is_named_and_does_no_harm(kernel_device, kind, index, text):
    whole, y = kernel_device.zeros(16), kernel_device.zeros(6)
    line = 4 if kind == 1 else 11 + kind
    with pytest.raises(
        gpucore.LaunchFailed, match=rf"faulty: source, line {line}, thread \(2, 0, 0\) of block \(1, 0, 0\): {text}"
    ):
        faulty(whole[4:12], y, kind, index, grid=2, block=4, shared=40)
    assert not whole.numpy().any()
    faulty(whole[4:12], y, 0, 7, grid=2, block=4, shared=40)
    assert whole.numpy()[11] == 1


def test_a_null_pointer(kernel_device):
    with pytest.raises(gpucore.LaunchFailed, match=r"line 4, .*null pointer|for `y`, which has 0"):
        faulty(kernel_device.zeros(8), None, 1, 0, grid=2, block=4, shared=40)


FILL = "KERNEL void fill(int* x) { x[threadIdx.x] = 1; }"


def test_the_variable_and_the_context_check_any_portable_kernel(kernel_device, monkeypatch):
    plain, x = Kernel(FILL), kernel_device.zeros(8, np.int32)
    planned = plain.planned(kernel_device, grid=1, block=5)
    for launch in [lambda: plain(x[:4], grid=1, block=5), lambda: planned(x[:4])]:
        with checking(), pytest.raises(gpucore.LaunchFailed, match="index 4"):
            launch()
    monkeypatch.setenv("GPUCORE_CHECK", "1")
    with pytest.raises(gpucore.LaunchFailed, match="index 4"):
        Kernel(FILL).specialize(N=1)(x[:4], grid=1, block=5)
    assert x.numpy().tolist() == [1] * 4 + [0] * 4
    assert [plain.checked, Kernel(FILL).checked, Kernel(FILL, checked=False).checked] == [False, True, False]
    assert not Kernel("__global__ void native() { [] {}(); }").checked
    monkeypatch.setenv("GPUCORE_CHECK", "maybe")
    with pytest.raises(gpucore.InvalidArgument, match="GPUCORE_CHECK is 1 or 0"):
        Kernel(FILL)


def test_native_source_cannot_be_asked_to_be_checked(kernel_device):
    with pytest.raises(gpucore.CompileFailed, match="a lambda is outside"):
        Kernel("__global__ void native() { [] {}(); }", checked=True).load(kernel_device)


def test_in_a_graph_the_fault_is_raised_at_the_next_wait(kernel_device):
    x = kernel_device.zeros(8, np.int32)
    with kernel_device.record() as graph:
        Kernel(FILL, checked=True)(x[:4], grid=1, block=5)
    for _ in range(2):
        graph.replay()
        with pytest.raises(gpucore.LaunchFailed, match=r"fill: .* index 4"):
            kernel_device.synchronize()
    assert x.numpy().tolist() == [1] * 4 + [0] * 4


ASSERTS = """
#include <assert.h>
__device__ int positive(int value) { assert(value > 0 && "no zeros"); return value; }
__global__ void invert(int* x) {
    int value = positive(x[threadIdx.x]);
    __syncthreads();
    x[threadIdx.x] = 12 / value;
}"""


def test_a_failed_assert_stops_its_thread_and_leaves_the_device_usable(kernel_device):
    invert, x = Kernel(ASSERTS), kernel_device.asarray([1, 2, -3, 4], np.int32)
    invert(x, grid=1, block=4)
    with pytest.raises(gpucore.LaunchFailed, match=r'invert: source, line 3, thread \(2, .*assert\(value > 0 && "no'):
        x.numpy()
    assert x.numpy().tolist() == [12, 6, -3, 3]
    invert(x, grid=1, block=2)
    invert.specialize(NDEBUG=1)(x[2:], grid=1, block=1)
    assert x.numpy().tolist() == [1, 2, -4, 3]


LOCKED = """
__device__ void lock(int* taken) { while (atomicCAS(taken, 0, 1)) {} }
KERNEL void locked(int* taken, int* x, int i) {
    int* places[2];
    if (i >= 0) places[1] = x + i;
    lock(taken);
    *places[1] += 1;
    atomicExch(taken, 0);
}"""


@pytest.mark.parametrize(("index", "text"), [(1, "index 1 is out of bounds for `x`"), (-1, "null pointer")])
def test_a_fault_under_a_lock_leaves_nobody_waiting(kernel_device, index, text):
    kernel, x = Kernel(LOCKED, checked=True), kernel_device.zeros(1, np.int32)
    with pytest.raises(gpucore.LaunchFailed, match=text):
        kernel(kernel_device.zeros(1, np.int32), x, index, grid=4, block=1)
    kernel(kernel_device.zeros(1, np.int32), x, 0, grid=4, block=1)
    assert x.numpy()[0] == 4
