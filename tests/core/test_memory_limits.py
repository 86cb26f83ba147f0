"""The pool and the host's limits."""

import gc
import multiprocessing
import sys

import numpy as np
import psutil
import pytest

import gpucore
import gpucore_mock
from gpucore.core import host_memory

MIB = 1 << 20


def test_cached_blocks_follow_the_live_memory_and_go_back_to_the_system():
    def resident():
        return psutil.Process().memory_info().rss

    device = gpucore.pick("cpu")
    gc.collect()
    device.release_cached()
    before, others = resident(), device.memory().used
    for size in range(8, 100, 3):
        tensor = device.zeros(size * MIB, np.uint8)
        memory = device.memory()
        assert memory.cached <= memory.used + 32 * MIB
    del tensor
    assert device.memory().cached <= others + 32 * MIB and resident() < before + others + 40 * MIB


def test_many_smaller_blocks_go_back_to_the_system_too():
    device, process = gpucore.pick("cpu"), psutil.Process()
    np.ones(16 * MIB, np.uint8)  # freeing this makes glibc serve such sizes from its heap
    before = process.memory_info().rss
    tensors = [device.zeros(size, np.uint8) for size in range(MIB // 8, MIB, 2048)]
    del tensors[:-1]
    cached = device.memory().cached
    assert process.memory_info().rss < before + cached + 32 * MIB


def test_a_block_in_steady_use_outlasts_stale_ones():
    with gpucore_mock.simulate({"memory": "2GiB"}):
        device = gpucore.pick("mock")
        with device.allocate(100 * MIB):
            for size in range(1, 15):
                device.allocate(size * MIB).free()
            device.allocate(100 * MIB).free()
            before = device.calls["allocate"]
            for _ in range(5):
                device.allocate(100 * MIB).free()
            assert device.calls["allocate"] <= before + 1


def test_the_cache_stays_out_of_the_drivers_reserve():
    with gpucore_mock.simulate({"memory": "2GiB"}):
        device = gpucore.pick("mock")
        device.capacity = 600 * MIB
        with device.allocate(480 * MIB):
            for size in range(5, 30):
                device.allocate(size * MIB).free()
                assert device.memory().free >= device.memory().reserve == 64 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_has_its_own_copy_of_a_large_tensor():
    tensor = gpucore.pick("cpu").zeros(4 * MIB, np.uint8)
    child = multiprocessing.get_context("fork").Process(target=tensor.fill_bytes, args=[1])
    child.start()
    child.join()
    assert child.exitcode == 0 and not tensor.numpy().any()


CGROUPS = {
    "version 2": (
        "0::/users/job\n",
        {
            "users/memory.max": "900",
            "users/memory.current": "800",
            "users/memory.stat": "anon 1\nactive_file 100\ninactive_file 50",
            "users/job/memory.max": "max",
            "users/job/memory.high": "600",
            "users/job/memory.current": "100",
        },
    ),
    "version 1, in a container that sees only its own": (
        "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/0123\n",
        {
            "memory/memory.limit_in_bytes": "600",
            "memory/memory.usage_in_bytes": "400",
            "memory/memory.stat": "total_inactive_file 50",
        },
    ),
}


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_tightest_cgroup_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, kind):
    membership, files = CGROUPS[kind]
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(host_memory, "_cgroups", host_memory._cgroups.__wrapped__)
    assert (host_memory.total(), host_memory.free(0)) == (600, 250)
    assert gpucore.pick("cpu").memory().free <= 250
