"""Queues, streams, graphs and threads: work happens in the order asked for."""

import contextlib
import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpucore import Buffer, Device
from gpucore.testing.tools import expect_bytes, holding, noise

SIZE = 1 << 20


def _relay(device: Device, source: Buffer) -> Buffer:
    """A copy of `source` at the end of a long queue of copies, so that a missing wait shows."""
    stages = [source, *(device.allocate(source.nbytes, "relay") for _ in range(16))]
    for previous, stage in itertools.pairwise(stages):
        stage.copy_from(previous)
    return stages[-1]


def test_a_read_follows_queued_work(device: Device) -> None:
    data = noise(SIZE, 1)
    expect_bytes(_relay(device, holding(device, data)), data)


def test_a_write_does_not_overtake_queued_work(device: Device) -> None:
    data = noise(SIZE, 2)
    source = holding(device, data)
    end = _relay(device, source)
    source.write(bytes(SIZE))
    expect_bytes(end, data)


def test_synchronize_waits_for_copies_that_were_only_queued(device: Device) -> None:
    there, back = device.pinned(SIZE, np.uint8), device.pinned(SIZE, np.uint8)
    there[:], back[:] = 7, 0
    source = device.allocate(SIZE)
    source.write(there, wait=False)
    _relay(device, source).read(out=back, wait=False)
    device.synchronize()
    assert (back == 7).all()


def test_an_event_orders_two_streams(device: Device) -> None:
    data = noise(SIZE, 3)
    source, end = holding(device, data), holding(device, bytes(SIZE))
    producer, consumer = device.stream(), device.stream()
    with producer:
        middle = _relay(device, source)
    event = producer.event()
    consumer.wait(event)
    with consumer:
        end.copy_from(middle)
        expect_bytes(end, data)
    assert event.done


def test_a_buffer_dropped_while_a_stream_uses_it_is_not_reused(device: Device) -> None:
    data = noise(SIZE, 4)
    source, stream = holding(device, data), device.stream()
    with stream:
        end = _relay(device, source)
    del source
    newcomers = [holding(device, bytes(SIZE)) for _ in range(17)]
    expect_bytes(end, data)
    for newcomer in newcomers:
        expect_bytes(newcomer, bytes(SIZE))


def test_a_graph_runs_only_when_replayed_and_reads_its_inputs_afresh(device: Device) -> None:
    source, target = device.allocate(1001), holding(device, bytes(1001))
    with device.record() as graph:
        target.copy_from(_relay(device, source))
        target.fill(9, 1000)
    expect_bytes(target, bytes(1001))
    for seed in range(3):
        source.write(noise(1001, seed))
        graph.replay()
        expect_bytes(target, noise(1001, seed)[:1000] + b"\x09")


def test_a_timer_measures_queued_work(device: Device) -> None:
    source, start = holding(device, bytes(SIZE)), time.perf_counter()
    with device.timer() as timer:
        _relay(device, source)
    assert 0 < timer.seconds <= time.perf_counter() - start


def test_threads_keep_their_own_data_and_leak_nothing(device: Device) -> None:
    def work(thread: int) -> None:
        with device.stream() if thread % 2 else contextlib.nullcontext():
            for step in range(25):
                data = noise(1 + step * 2999, thread * 100 + step)
                twin = device.allocate(len(data))
                twin.copy_from(holding(device, data))
                expect_bytes(twin, data)

    gc.collect()
    before = device.memory().used
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert device.memory().used == before
