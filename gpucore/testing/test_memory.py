"""Lifetime, bounds, budget and running out of memory."""

import gc

import numpy as np
import psutil
import pytest

import gpucore
from gpucore import Device, Feature
from gpucore.testing.tools import expect_bytes, holding, noise

MIB = 1 << 20
SPANS = [(0, 1), (1, 1), (3, 13), (16, 32), (255, 514), (0, 1001), (1000, 1)]  # offset and size, within 1001 bytes


@pytest.mark.parametrize("nbytes", [1, 3, 255, 4097, MIB + 1, 17 * MIB + 3])
def test_bytes_come_back_as_written(device: Device, nbytes: int) -> None:
    data = noise(nbytes)
    expect_bytes(holding(device, data), data)


@pytest.mark.parametrize(("offset", "nbytes"), SPANS)
def test_each_transfer_touches_only_its_own_bytes(device: Device, offset: int, nbytes: int) -> None:
    before, other = noise(1001, 1), noise(2002, 2)
    source = holding(device, other)

    def spliced(piece: bytes) -> bytes:
        return before[:offset] + piece + before[offset + nbytes :]

    written, copied, filled = (holding(device, before) for _ in range(3))
    written.write(other[:nbytes], offset)
    copied.copy_from(source, offset, 77, nbytes)
    filled.fill(0xA5, offset, nbytes)
    expect_bytes(written, spliced(other[:nbytes]))
    expect_bytes(copied, spliced(other[77 : 77 + nbytes]))
    expect_bytes(filled, spliced(b"\xa5" * nbytes))
    expect_bytes(source, other)

    host = bytearray(before)
    source.read(offset=offset, out=memoryview(host)[offset : offset + nbytes])
    assert host == spliced(other[offset : offset + nbytes])


def test_the_host_may_change_its_data_once_a_write_returns(device: Device) -> None:
    for data in (np.empty(MIB, np.uint8), device.pinned(MIB, np.uint8)):
        data[:] = 1
        buffer = device.allocate(MIB)
        buffer.write(data)
        data[:] = 2
        expect_bytes(buffer, b"\1" * MIB)


def test_buffers_are_aligned_and_share_no_bytes(device: Device) -> None:
    device.release_cached()
    contents = [noise(nbytes, seed) for seed, nbytes in enumerate([1, 256, 1000, 4096, 65536] * 8)]
    buffers = [holding(device, data) for data in contents]
    for buffer, data in zip(buffers, contents, strict=True):
        expect_bytes(buffer, data)
        assert device.raw_address(buffer.handle) % 16 == 0


def test_zero_bytes_and_empty_tensors_are_valid(device: Device) -> None:
    buffer = holding(device, b"")
    buffer.fill(1)
    buffer.copy_from(device.allocate(0))
    assert buffer.valid
    assert buffer.read() == b""
    assert device.zeros((3, 0)).copy().numpy().shape == (3, 0)


def test_a_transfer_out_of_bounds_is_refused_and_changes_nothing(device: Device) -> None:
    data = noise(100)
    buffer = holding(device, data)
    for attempt in (
        lambda: buffer.write(bytes(101)),
        lambda: buffer.write(bytes(1), -1),
        lambda: buffer.read(2, 99),
        lambda: buffer.fill(0, 50, 51),
        lambda: buffer.copy_from(device.allocate(101)),
    ):
        with pytest.raises(gpucore.CopyFailed):
            attempt()
    expect_bytes(buffer, data)


def test_a_buffer_ends_when_freed_dropped_or_left(device: Device) -> None:
    gc.collect()
    before = device.memory().used
    freed, dropped = device.allocate(1000), device.allocate(2000)
    with device.allocate(4000) as left:
        assert device.memory().used == before + 7000
    freed.free()
    del dropped
    assert device.memory().used == before
    for ended in (freed, left):
        with pytest.raises(gpucore.InvalidBuffer):
            ended.read()


def test_released_memory_goes_back_to_the_system(device: Device) -> None:
    in_host = device.supports(Feature.HOST_VIEW) or device.info.kind == "cpu"
    if not in_host and device.call(device.raw_free_memory) is None:
        pytest.skip(f"unsupported: the driver of {device.id} does not report free memory")
    size, rounds = min(32 * MIB, device.info.memory // 16), 8

    def taken() -> int:
        device.synchronize()
        device.release_cached()
        return int(psutil.Process().memory_info().rss) if in_host else -device.memory().free

    def growth() -> int:
        before = taken()
        for _ in range(rounds):
            device.allocate(size).fill(1)
            after = taken()
        return after - before

    # Other programs move these figures too, but a leak shows every time.
    assert any(growth() < size * rounds // 2 for _ in range(3))


def test_the_budget_is_hard(device: Device) -> None:
    gc.collect()
    device.set_budget(device.memory().used + 1000)
    exact = device.allocate(1000)
    with pytest.raises(gpucore.BudgetExceeded):
        device.allocate(1)
    exact.free()
    assert device.allocate(1000).valid


def test_running_out_of_memory_is_said_so_and_leaves_the_device_usable(device: Device) -> None:
    with pytest.raises(gpucore.OutOfMemory):
        device.allocate(device.info.memory + 1)
    with pytest.raises(gpucore.OutOfMemory):
        device.call(device.raw_allocate, 1 << 60)  # past the core's own check, to the driver
    device.health().check()


def test_the_memory_figures_are_possible(device: Device) -> None:
    free = device.call(device.raw_free_memory)
    assert device.info.memory > 0
    assert free is None or free > 0
    assert 0 < (device.info.max_allocation or 1) <= device.info.memory


def test_allocations_are_in_the_devices_own_memory(device: Device) -> None:
    before = device.health()
    with device.allocate(MIB, "resident"):
        after = device.health(since=before)
    after.check()
    assert after.grown == {"resident": MIB}
