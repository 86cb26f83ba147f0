"""Copies from one device to another."""

import numpy as np
import pytest

import gpucore
import gpucore_mock
from gpucore.core.peer import PeerCopier


def check_copies(source, target):
    """Each round uses the stage again, or outgrows it, before the one ahead has been awaited."""
    copier, rounds = PeerCopier(source, target), []
    for byte, size in enumerate([1 << 20, 1 << 20, 300, 1 << 22, 1 << 22]):
        sources = [source.empty(count, np.uint8).fill_bytes(byte + count % 2) for count in (size, 7)]
        rounds.append([target.zeros(count + 1, np.uint8)[1:] for count in (size, 7)])
        copier.copy(sources, rounds[-1])
    for byte, (even, odd) in enumerate(rounds):
        assert (even.numpy() == byte).all() and (odd.numpy() == byte + 1).all()


@pytest.fixture
def mocks():
    with gpucore_mock.simulate(*2 * [{"memory": "64MiB", "features": {"host_view", "streams"}}]):
        yield gpucore.pick("mock:0"), gpucore.pick("mock:1")


def test_copies_keep_their_order_between_any_two_devices(device, mocks):
    for pair in mocks, (device, mocks[1]), (mocks[1], device):
        check_copies(*pair)


def test_the_host_waits_for_neither_of_two_devices_that_share_events(mocks):
    source, target = mocks
    copier, earlier = PeerCopier(source, target), [source.event(), target.event()]
    there, back = target.empty(8, np.uint8), source.empty(8, np.uint8)
    for byte in 1, 2:
        copier.copy([source.empty(8, np.uint8).fill_bytes(byte)], [there])
    PeerCopier(target, source).copy([there], [back])
    assert not any(event.done for event in earlier)
    assert (back.numpy() == 2).all()


def test_between_backends_the_host_waits_only_for_the_source(mocks):
    cpu, earlier = gpucore.pick("cpu"), mocks[0].event()
    PeerCopier(cpu, mocks[0]).copy([cpu.zeros(8)], [mocks[0].empty(8)])
    assert not earlier.done


def test_cuda_follows_the_events_of_another_cuda_device(cuda):
    """The same card, opened again, stands in for a second."""
    twin = type(cuda)(cuda.info)
    with twin.stream():
        check_copies(cuda, twin)
        check_copies(twin, cuda)
        large, copier = cuda.empty(1 << 30, np.uint8), PeerCopier(cuda, twin)
        pair = [cuda.zeros(8)], [twin.empty(8)]
        copier.copy(*pair)
        for _ in range(200):
            large.fill_bytes(1)
        busy = cuda.event()
        copier.copy(*pair)
        assert not busy.done
        twin.event().synchronize()
        assert busy.done
