import numpy as np
import pytest

import gpucore
from gpucore import ops


def test_a_graph_keeps_its_buffers_until_it_is_freed(device, used):
    x, step = device.zeros(256), device.asarray(np.ones(256, np.float32))
    with device.record() as graph:
        ops.add(x, step, out=x)
    step.free()
    device.zeros(256)  # would take over its memory
    graph.replay()
    graph.replay()
    assert (x.numpy() == 2).all()
    assert used() == 2048
    graph.free()
    assert used() == 1024
    with pytest.raises(gpucore.NotInitialized):
        graph.replay()


def test_scratch_is_reused_within_a_recording_and_never_outside(device, used):
    x = device.zeros(1024)
    with device.record() as graph:
        y = x
        for _ in range(50):
            y = ops.add(y, 1)
    assert used() == 3 * 4096
    outsider = device.zeros(1024)
    graph.replay()
    assert (y.numpy() == 50).all()
    assert not outsider.numpy().any()


def test_a_write_is_frozen_but_a_queued_copy_is_read_afresh(device):
    frozen, fresh, result = np.float32([1]), device.pinned(1), device.pinned(1)
    a, b = device.empty(1), device.empty(1)
    with device.record() as graph:
        a.write(frozen)
        b.write(fresh, wait=False)
        ops.add(a, b, out=a).numpy(result, wait=False)
    frozen[0] = 1000
    for value in (10, 20):
        fresh[0] = value
        graph.replay()
        device.synchronize()
        assert result[0] == value + 1


@pytest.mark.parametrize("action", [lambda x: x.numpy(), np.asarray, lambda x: x.device.synchronize()])
def test_reading_while_recording_raises_and_ends_the_recording(device, action):
    x = device.zeros(4)
    with pytest.raises(gpucore.CopyFailed, match="while recording"), device.record() as graph:
        ops.add(x, 1, out=x)
        action(x)
    with pytest.raises(gpucore.NotInitialized):
        graph.replay()
    assert ops.add(x, 5).numpy()[0] == 5


def test_a_graph_can_be_replayed_within_another(device):
    x = device.zeros(4)
    with device.record() as inner:
        ops.add(x, 1, out=x)
    with device.record() as outer:
        inner.replay()
        ops.multiply(x, 10, out=x)
        inner.replay()
    inner.free()
    outer.replay()
    assert x.numpy()[0] == 11


def test_a_read_outside_a_stream_sees_its_work(device):
    x, stream = device.zeros(1 << 20), device.stream()
    with stream:
        for _ in range(20):
            ops.add(x, 1, out=x)
    assert (x.numpy() == 20).all()
    stream.close()
    with pytest.raises(gpucore.NotInitialized), stream:
        pass


def test_kernels_use_mapped_memory_in_place(device):
    if device.backend != "cuda":
        assert device.mapped(4) is None
        return
    array, tensor = device.mapped(4)
    array[:] = 1, 2, 3, 4
    gpucore.ops.multiply(tensor, 2, out=tensor)
    device.synchronize()
    assert array.tolist() == [2, 4, 6, 8]


def test_an_interrupted_close_is_finished_by_the_next_wait(mock):
    stream = mock.stream()
    mock.inject("synchronize", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.close()
    assert mock._side_queues  # its work may not have ended
    mock.synchronize()
    assert not mock._side_queues


def test_misused_streams_say_so(mock):
    with mock.stream() as stream, pytest.raises(gpucore.InvalidArgument, match="its own `with`"):
        stream.close()
    with pytest.raises(gpucore.InvalidArgument, match=r"stream\.event"):
        mock.wait(stream)


def test_a_queued_write_refuses_data_that_it_could_not_read_afresh(mock):
    with pytest.raises(gpucore.InvalidArgument, match="contiguous"):
        mock.allocate(4).write(np.zeros(8, np.uint8)[::2], wait=False)


def test_new_memory_is_not_touched_later_by_a_busy_stream(kernel_device):
    device, stream = kernel_device, kernel_device.stream()
    busy = device.zeros(1 << 22)
    device.release_cached()
    for _ in range(50):
        ops.add(busy, 1, out=busy)
    fresh = device.allocate(12345)
    with stream:
        fresh.write(b"x")
    assert fresh.read(1) == b"x"
