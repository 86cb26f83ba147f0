"""Each feature that a device claims. Streams and graphs work on every device, so they are tested with ordering."""

from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore import Device, Feature, Kernel
from gpucore.testing.tools import need

SOURCE = Path(__file__).with_name("features.cu")
IN_ANY_DIALECT = [Feature.KERNELS, Feature.FP64, Feature.FP16]
IN_CUDA = [Feature.BF16, Feature.TENSOR_CORES, Feature.ASYNC_COPY]

HALVES_IN_OPENCL = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
__kernel void feature(__global float* out, float two) {
    half x = two;
    out[get_global_id(0)] = x * x + x;
}"""
WARPS = """
struct Pair { char tag; float4 values; };
__global__ void exchange(int* out, Pair pair) {
    extern __shared__ int staged[];
    staged[threadIdx.x] = __shfl_xor_sync(0xffffffff, (int)threadIdx.x, 1) + pair.tag;
    __syncthreads();
    int votes = __popc(__ballot_sync(0xffffffff, threadIdx.x < pair.values.y));
    out[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x] + votes;
}"""
NUMBER = """
KERNEL void number(GLOBAL int* out, int8_t a, int64_t b, float c) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int i = (block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[i] = i + a + (int)(b >> 32) + (int)c;
}"""


@pytest.mark.parametrize("feature", IN_ANY_DIALECT + IN_CUDA)
def test_a_kernel_can_use_the_feature(device: Device, feature: Feature) -> None:
    need(device, feature)
    need(device, Feature.KERNELS)
    if feature in IN_CUDA and device.toolchain.language != "cuda":
        pytest.skip(f"unsupported: only CUDA C++ has a standard way to use {feature}")
    out = device.empty(32).fill_bytes(0xFF)
    kernel = Kernel.from_file(SOURCE, constants={f"USE_{feature.upper()}": 1})
    if feature == Feature.FP16 and device.toolchain.language == "opencl":
        kernel = Kernel(HALVES_IN_OPENCL)
    kernel(out, 2.0, grid=1, block=32)
    assert out.numpy().tolist() == [6] * 32


def test_a_launch_has_its_geometry_scalars_and_offset(device: Device) -> None:
    need(device, Feature.KERNELS)
    out = device.zeros(186, np.int32)
    Kernel(NUMBER)(out[3:], -1, 20 << 32, 300.5, grid=(2, 3, 2), block=(5, 3))
    assert out.numpy().tolist() == [0, 0, 0, *range(319, 499), 0, 0, 0]


def test_warps_structs_and_extern_shared_memory(device: Device) -> None:
    need(device, Feature.KERNELS)
    kernel = Kernel(WARPS)
    block = 64 if kernel.max_threads(device) >= 64 else 32
    out, i = device.zeros(block, np.int32), np.arange(block)
    if kernel.load(device).max_shared < 256:
        pytest.skip(f"unsupported: {device.id} has no extern shared memory")
    kernel(out, (100, (0, 40, 0, 0)), grid=1, block=block, shared=256)
    assert out.numpy().tolist() == (((block - 1 - i) ^ 1) + 100 + np.where(i < 32, 32, 8)).tolist()


def test_checked_mode_stops_a_bad_index(device: Device) -> None:
    need(device, Feature.KERNELS)
    out = device.zeros(8, np.int32)
    with pytest.raises(gpucore.LaunchFailed, match="index 4 is out of bounds for `out`"):
        Kernel(NUMBER, checked=True)(out[:4], 1, 0, 0, grid=1, block=5)
    assert out.numpy().tolist() == [1, 2, 3, 4, 0, 0, 0, 0]


def test_bad_source_is_an_ordinary_error(device: Device) -> None:
    need(device, Feature.KERNELS)
    with pytest.raises(gpucore.CompileFailed, match="undeclared_name"):
        Kernel("KERNEL void bad(GLOBAL int* x) { *x = undeclared_name; }").load(device)
    device.health().check()


def test_a_host_view_is_the_memory_itself(device: Device) -> None:
    need(device, Feature.HOST_VIEW)
    x = device.asarray(np.arange(5))
    assert x.address, "HOST_VIEW needs raw_address"
    device.synchronize()
    assert x[1:].view().tolist() == [1, 2, 3, 4]
    x[1:].view()[0] = 9
    assert x.numpy().tolist() == [0, 9, 2, 3, 4]


def test_dlpack_shares_memory_that_outlives_its_first_owner(device: Device) -> None:
    need(device, Feature.DLPACK)
    x = device.asarray(np.arange(6, dtype=np.int32))
    shared = device.from_dlpack(x[2:])
    x[2:3].fill_bytes(0)
    x.free()
    device.zeros(6, np.int32)
    assert shared.numpy().tolist() == [0, 3, 4, 5]
