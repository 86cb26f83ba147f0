import numpy as np
import pytest

from gpucore import LaunchFailed

KERNEL = """__global__ void careless(int* out) {{
    __shared__ int cells[128];
    int me = threadIdx.x;
    cells[me] = me;
    {}
    {}
}}"""


@pytest.mark.parametrize(
    ("fifth", "sixth", "message"),
    [
        (
            "",
            "out[me] = cells[me ^ 1];",
            r"race.*thread \(1, 0, 0\) writes at .*line 4.*thread \(0, 0, 0\) reads at .*line 6",
        ),
        (
            "__syncwarp();",
            "out[me] = cells[(me + 64) % 128];",
            r"race.*\(0, 0, 0\) reads.*line 6.*\(64, 0, 0\) writes.*line 4",
        ),
        ("__syncthreads();", "cells[0] = me;", "race.*writes at .*line 6.*writes at .*line 6"),
        ("__syncthreads();", "out[me] = cells[5]; atomicAdd(cells + 5, 1);", "race.*reads.*atomically changes"),
        ("__syncthreads(); if (!me) cells[0] = 0;", "atomicAdd(cells, 1);", "race.*writes.*atomically changes"),
        (
            "if (me < 40) __syncthreads();",
            "",
            r"barrier.*\(0, 0, 0\) reaches .*line 5, but thread \(40, 0, 0\) does not",
        ),
        (
            "if (me < 64) __syncthreads();",
            "else __syncthreads();",
            r"barrier.*line 5.*\(64, 0, 0\) waits at another.*line 6",
        ),
    ],
)
def test_races_and_divergent_barriers_are_named(run, fifth, sixth, message):
    with pytest.raises(LaunchFailed, match=f"careless: .*{message}"):
        run(KERNEL.format(fifth, sixth), np.zeros(128, np.int32), grid=3, block=128, checked=True)


@pytest.mark.parametrize(
    ("fifth", "sixth", "last"),
    [
        ("__syncthreads();", "out[me] = cells[127 - me];", 0),
        ("__syncwarp();", "out[me] = cells[me ^ 1];", 126),
        ("__syncthreads(); cells[0] = 7; __syncthreads();", "out[me] = cells[0];", 7),
        ("__syncthreads(); atomicAdd(cells, 1); __syncthreads();", "out[me] = cells[0];", 128),
        ("if (me < 40) return; __syncthreads();", "out[me] = cells[41];", 41),
        ("__syncthreads(); ((char*)cells)[me] = 1; __syncthreads();", "out[me] = cells[3];", 0x01010101),
    ],
)
def test_sound_kernels_pass(run, fifth, sixth, last):
    assert run(KERNEL.format(fifth, sixth), np.zeros(128, np.int32), grid=3, block=128, checked=True)[-1] == last
