"""Forks, homes, shared caches, faults and full memory, in real processes where that matters.

Missing, mismatched and dying drivers are in plugins/*/test_probing.py, and broken plugins in registry/test_plugins.py.
"""

import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gpucore
from gpucore_mock import simulate

MIB = 1 << 20
PRELUDE = """
import multiprocessing, sys
import gpucore

def work():
    device = gpucore.pick(sys.argv[1])
    x = device.asarray([1.0, 2.0], "float32")
    return gpucore.ops.add(x, x).numpy().tolist()

def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(work).get(60)
"""
# Keeps the device busy, and only then copies.
SLOW_COPY = """
KERNEL void slow_copy(GLOBAL const int* source, GLOBAL int* target, int rounds) {
    unsigned noise = 1;
    for (int i = 0; i < rounds; i++) noise = noise * noise + i;
    target[1] = noise;
    target[0] = source[noise == 12345];
}"""


def start(device, source, **env):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), device.id]
    env = {name: value for name, value in (os.environ | env).items() if value is not None}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output.strip(), errors


def test_list_devices_then_fork_then_use_one(device):
    program = "assert gpucore.devices() and gpucore.is_available(sys.argv[1]); print(in_a_fork())"
    assert finish(start(device, program))[0] == "[2.0, 4.0]"


def test_a_fork_waits_for_another_threads_discovery():
    program = """
        import threading, time
        from gpucore.registry import plugins

        discover, began = plugins._discover, threading.Event()
        plugins._discover = lambda: (began.set(), time.sleep(0.3), discover())
        threading.Thread(target=plugins.plugins).start()
        began.wait()
        print(in_a_fork())
    """
    assert finish(start(gpucore.pick("cpu"), program))[0] == "[2.0, 4.0]"


def test_use_a_device_then_fork_then_use_it_again(device):
    program = """
        work()
        try:
            print(in_a_fork())
        except gpucore.NotInitialized as error:
            print(error)
        assert work() == [2, 4]
    """
    assert ("[2.0, 4.0]" if device.backend == "cpu" else '"spawn"') in finish(start(device, program))[0]


def test_a_home_that_cannot_be_made_or_written(device):
    unset = dict.fromkeys(["GPUCORE_CACHE_DIR", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "POCL_CACHE_DIR"])
    assert finish(start(device, "print(work())", HOME="/proc/nobody", **unset)) == ("[2.0, 4.0]", "")


def test_eight_processes_fill_one_cache_and_a_cut_entry_is_a_miss(driver_device, tmp_path):
    def run(count):
        processes = [start(driver_device, "print(work())", GPUCORE_CACHE_DIR=str(tmp_path)) for _ in range(count)]
        assert [finish(process)[0] for process in processes] == ["[2.0, 4.0]"] * count

    run(8)
    [entry] = [path for path in tmp_path.rglob("*") if path.is_file()]  # so no lock file, and no draft
    entry.write_bytes(cut := entry.read_bytes()[:100])
    run(1)
    assert len(entry.read_bytes()) > len(cut)


@pytest.mark.gpu
def test_an_illegal_address_loses_the_device_and_clean_up_is_quiet(kernel_device):
    if kernel_device.info.kind == "cpu":
        pytest.skip("on a CPU an illegal address ends the process")
    program = """
        device = gpucore.pick(sys.argv[1])
        x, large, stream = device.zeros(4, "int32"), device.allocate(64 << 20), device.stream()
        pinned, event = device.pinned(4), device.event()
        wild = gpucore.Kernel("KERNEL void wild(GLOBAL int* x, int64_t at) { x[at] = 1; }")
        with device.record() as graph:
            wild(x, 0, threads=1)
        wild(x, 1 << 42, threads=1)
        for call in (device.synchronize, x.numpy, graph.replay, work, lambda: device.health().check()):
            try:
                call()
            except gpucore.DeviceLost as error:
                print(error.message.replace("\\n", " "))
        large.free()
        del stream, event, pinned, graph
    """
    output, errors = finish(start(kernel_device, program))
    first, *later = output.splitlines()
    assert kernel_device.backend != "cuda" or "illegal" in first.lower()
    assert [line.endswith(f"first cause: {first}") for line in later] == [True] * 4
    assert errors == ""


def test_out_of_memory_while_the_pool_holds_free_blocks(mock):
    mock.capacity = 8 * MIB
    mock.allocate(6 * MIB).free()
    assert mock.memory().cached == 6 * MIB
    with mock.allocate(7 * MIB), pytest.raises(gpucore.OutOfMemory, match="1 MiB available"):
        mock.allocate(2 * MIB)


def test_a_full_card_gives_up_its_pool_and_then_refuses_cleanly(cuda):
    cuda.release_cached()
    with cuda.allocate(cuda.memory().free - 1536 * MIB, "ballast"):
        cuda.allocate(1000 * MIB).free()
        assert cuda.memory().free < 1200 * MIB < cuda.memory().available
        with cuda.allocate(1200 * MIB), pytest.raises(gpucore.OutOfMemory):
            cuda.allocate(500 * MIB)
        x = cuda.asarray([1.0], "float32")
        assert gpucore.ops.add(x, x).numpy() == [2]
    cuda.health().check()


def test_a_buffer_dropped_under_a_running_kernel_is_not_reused(kernel_device):
    device = kernel_device
    source, target = device.asarray([7, 7], np.int32), device.zeros(2, np.int32)
    with (stream := device.stream()):
        gpucore.Kernel(SLOW_COPY)(source, target, 20_000_000, grid=1, block=1)
    del source
    newcomers = [device.zeros(2, np.int32) for _ in range(64)]
    stream.synchronize()
    assert (target.numpy()[0], len(newcomers)) == (7, 64)


def test_a_buffer_over_the_largest_allocation_is_a_clear_error(kernel_device):
    largest = kernel_device.info.max_allocation
    if largest is None or largest + MIB > kernel_device.memory().available:
        pytest.skip("one buffer can take all of this device's memory")
    with pytest.raises(gpucore.OutOfMemory, match=r"holds at most .* split the data"):
        kernel_device.allocate(largest + 1)


def test_search_splits_data_over_the_largest_allocation():
    from gpucore.search import Index

    vectors = np.random.default_rng(0).standard_normal((20_000, 64), np.float32)
    with simulate({"max_allocation": MIB}):
        _, ids = Index(vectors, device=gpucore.pick("mock")).search(vectors[::5000], k=1)
    assert ids[:, 0].tolist() == [0, 5000, 10_000, 15_000]


@pytest.mark.parametrize("on_a_stream", [False, True])
def test_dlpack_from_a_producer_that_is_still_writing(cuda, on_a_stream):
    import cupy

    slow_copy = cupy.RawKernel(SLOW_COPY.replace("KERNEL", 'extern "C" __global__').replace("GLOBAL", ""), "slow_copy")
    source, target = cupy.full(2, 7, np.int32), cupy.zeros(2, np.int32)
    cupy.cuda.Device().synchronize()
    with cuda.stream() if on_a_stream else contextlib.nullcontext(), cupy.cuda.Stream(non_blocking=True) as producer:
        slow_copy((1,), (1,), (source, target, np.int32(20_000_000)))
        assert not producer.done
        assert cuda.from_dlpack(target).numpy()[0] == 7


def test_dlpack_to_a_consumer_waits_for_our_own_stream(mock):
    x = mock.zeros(4, np.uint8)
    with (stream := mock.stream()):
        x.fill_bytes(7)
    assert not stream.event().done
    assert np.from_dlpack(x).tolist() == [7] * 4
