"""Large private arrays, which PoCL keeps on one stack for a whole block."""

import numpy as np
import pytest

import gpucore

LARGE = gpucore.Kernel("""
__device__ float last(int n) {
    float a[16384];
    for (int i = 0; i < n; i++) a[i] = i + threadIdx.x;
    __syncthreads();
    return a[n - 1 - threadIdx.x];
}
KERNEL void large(float* x, int n) {
    float value = last(n);
    if (thread_index() < 256) x[thread_index()] = value;
}""")


def test_a_block_shrinks_to_fit_the_stack_or_is_refused(kernel_device):
    if "PoCL" not in kernel_device.toolchain.version:
        pytest.skip("only PoCL keeps a block on one stack")
    x = kernel_device.zeros(256)
    LARGE(x, 16384, threads=256)
    np.testing.assert_array_equal(x.numpy(), 16383)
    with pytest.raises(gpucore.InvalidArgument, match="block=4096 is impossible"):
        LARGE(x, 16384, grid=1, block=4096)
