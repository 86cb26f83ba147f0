"""Warps are 32 wide on every device, and threads may part ways as they do on CUDA."""

import numpy as np
import pytest

from gpucore import Kernel

LANES = np.arange(64) % 32
VALUES = (np.arange(64) * 7 % 23).astype(np.int32)
both = pytest.mark.parametrize("checked", [False, True], ids=["plain", "checked"])


def run(device, body, rows=1, helpers="", block=64, **settings):
    head = "__global__ void k(const int* x, int* out) { int i = threadIdx.y * blockDim.x + threadIdx.x, v = x[i];"
    out = device.zeros((rows, 64), np.int32)
    Kernel(f"{helpers}\n{head}\n{body} }}", **settings)(device.asarray(VALUES), out, grid=1, block=block)
    return out.numpy()


def per_warp(reduce, values=VALUES):
    return np.repeat(reduce(values.reshape(2, 32), axis=1), 32)


@both
def test_shuffles_and_votes(kernel_device, checked):
    calls = ["__shfl_sync(~0u, v, 35)", "__shfl_up_sync(~0u, v, 3, 8)", "__shfl_down_sync(~0u, v + 0.5, 5)"]
    calls += [
        "__shfl_xor_sync(~0u, (long long)v << 32, 9) >> 32",
        "__ballot_sync(~0u, v > 9)",
        "__any_sync(~0u, i == 3)",
    ]
    calls += ["__all_sync(~0u, i != 3)", "__syncthreads_count(v > 9)"]
    body = "".join(f"out[{64 * row} + i] = {call};" for row, call in enumerate(calls))
    i = np.arange(64)
    sources = [i - LANES + 3, np.where(i % 8 >= 3, i - 3, i), np.where(LANES < 27, i + 5, i), i ^ 9]
    votes = [per_warp(np.sum, (VALUES > 9) << LANES).astype(np.int32), i < 32, i >= 32, [(VALUES > 9).sum()] * 64]
    out = run(kernel_device, body, len(calls), block=(16, 4), checked=checked)
    np.testing.assert_array_equal(out, [*(VALUES[each] for each in sources), *votes])


WARP_SUM = """__device__ int warp_sum(int v) {
    for (int by = warpSize / 2; by > 0; by /= 2) v += __shfl_down_sync(0xffffffff, v, by);
    return v;
}"""


@both
def test_the_usual_reduction_where_one_warp_goes_on(kernel_device, checked):
    body = """
    static __shared__ int sums[32];
    v = warp_sum(v);
    if (i % 32 == 0) sums[i / 32] = v;
    __syncthreads();
    if (i >= 32) return;
    v = warp_sum(i < 2 ? sums[i] : 0);
    if (i == 0) out[0] = v;"""
    assert run(kernel_device, body, helpers=WARP_SUM, checked=checked)[0, 0] == VALUES.sum()


def test_warps_that_branch_and_loop_differently(kernel_device):
    body = """
    int total = 0;
    for (int round = 0; round < 9; round++) {
        if (round == 2 + 3 * (i / 32)) break;
        if (round == 1) continue;
        switch (i / 32 + round) {
        case 0: total += __shfl_sync(~0u, v, 1); break;
        case 1: total += 1000;
        default: total += __shfl_xor_sync(~0u, v, round);
        }
    }
    unsigned odd = __ballot_sync(~0u, i & 1);
    if (i & 1) total += __shfl_sync(odd, v, 31); else total -= 1;
    out[i] = total;"""
    i = np.arange(64)
    expected = np.where(i < 32, VALUES[1], 1000 + sum(VALUES[i ^ by] for by in (0, 2, 3, 4)))
    np.testing.assert_array_equal(run(kernel_device, body)[0], expected + np.where(i & 1, VALUES[i | 31], -1))


def test_volatile_code_that_counts_on_a_warp_in_step(kernel_device):
    helper = "__device__ void last(volatile int* s, int i) { for (int by = 32; by; by /= 2) s[i] += s[i + by]; }"
    body = "__shared__ int s[64]; s[i] = v; __syncthreads(); if (i < 32) last(s, i); if (i == 0) *out = s[0];"
    assert run(kernel_device, body, helpers=helper)[0, 0] == VALUES.sum()


@pytest.mark.parametrize("shape", ["if (i >= 40) return; {}", "if (i < 40) {{ {} }}"])
def test_threads_that_have_returned_do_not_hold_up_a_barrier(kernel_device, shape):
    work = (
        "for (int n = 0; n < 3; n++) { s[i] = v; __syncthreads(); v = s[(i + 1) % 40]; __syncthreads(); } out[i] = v;"
    )
    out = run(kernel_device, "__shared__ int s[64];" + shape.format(work))
    np.testing.assert_array_equal(out[0], [*np.roll(VALUES[:40], -3), *[0] * 24])


def test_cooperative_groups(kernel_device):
    helpers = "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;"
    body = """
    cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<16> tile = cg::tiled_partition<16>(block);
    for (int by = tile.size() / 2; by; by /= 2) v += tile.shfl_xor(v, by);
    cg::sync(block);
    out[block.thread_rank()] = v + tile.thread_rank();"""
    expected = np.repeat(VALUES.reshape(4, 16).sum(1), 16) + LANES % 16
    np.testing.assert_array_equal(run(kernel_device, body, helpers=helpers)[0], expected)


def test_matches_and_reductions_within_a_mask(kernel_device):
    body = """
    out[i] = __match_any_sync(~0u, v % 3);
    if (i % 32 >= 8) return;
    out[64 + i] = __reduce_add_sync(0xff, v) + 1000 * __reduce_max_sync(0xff, v);"""
    if kernel_device.backend == "cuda" and kernel_device.level < (8, 0):
        pytest.skip("needs compute capability 8.0")
    same, reduced = run(kernel_device, body, rows=2)
    kinds, first = (VALUES % 3).reshape(2, 32), VALUES.reshape(2, 32)[:, :8]
    np.testing.assert_array_equal(
        same.view(np.uint32), ((kinds[:, :, None] == kinds[:, None]) << np.arange(32)).sum(2).ravel()
    )
    np.testing.assert_array_equal(reduced, np.repeat(first.sum(1) + 1000 * first.max(1), 32) * (LANES < 8))
