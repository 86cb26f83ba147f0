import numpy as np
import pytest

import gpucore

N = 20_000
THREAD = "int i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= n) return;"


def test_each_thread_gets_its_own_old_value(run, form):
    source = f"""__global__ void compact(int* counts, int* odd, int* by_digit, int n) {{
        {THREAD}
        if (i % 2) odd[atomicAdd(counts + 10, 1)] = i;
        by_digit[i % 10 * (n / 10) + atomicAdd(counts + i % 10, 1)] = i;
    }}"""
    blanks = (np.zeros(shape, np.int32) for shape in (11, N // 2, (10, N // 10)))
    _, odd, by_digit = run(source, *blanks, N, threads=N)
    assert (np.sort(odd) == np.arange(1, N, 2)).all()
    assert (np.sort(by_digit) == np.arange(N).reshape(-1, 10).T).all()


@pytest.mark.parametrize("bins", [1, 300, 30_000])
def test_updates_that_nobody_looks_at_all_arrive(run, bins):
    source = f"""__global__ void note(const int* at, double* sums, int* lowest, unsigned* bits, float* total, int n) {{
        {THREAD}
        atomicAdd(sums + at[i], i), atomicMin(lowest + at[i], -i), atomicOr(bits + at[i], 1u << i % 32);
        atomicAdd(total, 1.0f);
    }}"""
    at, i = np.random.default_rng(0).integers(0, bins, N, np.int32), np.arange(N, dtype=np.int32)
    wanted = np.ones(bins), np.ones(bins, np.int32), np.zeros(bins, np.uint32)
    _, *got, total = run(source, at, *wanted, np.ones(1, np.float32), N, threads=N)
    np.add.at(wanted[0], at, i)
    np.minimum.at(wanted[1], at, -i)
    np.bitwise_or.at(wanted[2], at, (1 << i % 32).astype(np.uint32))
    assert all(map(np.array_equal, got, wanted)) and total == N + 1


def test_a_thread_sees_its_own_update_through_another_parameter():
    source = f"""__global__ void look(int* counts, const volatile int* same, int* seen, int n) {{
        {THREAD}
        atomicAdd(counts + i, 1);
        seen[i] = same[i];
    }}"""
    cpu = gpucore.pick("cpu")
    counts, seen = cpu.zeros(N, np.int32), cpu.zeros(N, np.int32)
    gpucore.Kernel(source)(counts, counts, seen, N, threads=N)
    assert seen.numpy().all()


def test_a_lock_among_the_threads_of_a_warp_does_not_hang(run):
    source = f"""__global__ void count(int* lock, volatile int* total, int n) {{
        {THREAD}
        while (atomicCAS(lock, 0, 1)) {{}}
        *total += 1;
        __threadfence();
        atomicExch(lock, 0);
    }}"""
    assert run(source, np.zeros(1, np.int32), np.zeros(1, np.int32), N, threads=N)[1] == N
