import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpucore
from gpucore import dtypes
from gpucore.core import staging
from gpucore.core.buffer import fill_buffers
from gpucore.core.units import format_size, parse_size

PLAIN = [dtype for dtype in dtypes.ALL if dtype.storage.name == dtype.name]


@pytest.mark.parametrize("dtype", PLAIN, ids=str)
def test_each_type_comes_back_as_it_went(device, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype.storage)
    tensor = device.asarray(values)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (values.dtype, (2, 3), values.nbytes)
    np.testing.assert_array_equal(tensor.numpy(), values, strict=True)


def test_any_host_layout_gives_the_same_tensor(device):
    clean = np.arange(12, dtype=np.float32).reshape(3, 4)
    for values in (np.asfortranarray(clean), clean.astype(">f4"), np.repeat(clean, 2, 1)[:, ::2], clean.tolist()):
        np.testing.assert_array_equal(device.asarray(values, np.float32).numpy(), clean)
    assert device.asarray(2.5).shape == ()
    assert device.asarray(2.5).numpy() == 2.5


def test_bfloat16_rounds_to_the_nearest_even_and_keeps_nan(device):
    tensor = device.asarray([1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf], "bfloat16")
    np.testing.assert_array_equal(tensor.numpy(), [1, 1 + 2**-6, np.nan, -np.inf])


def test_slices_and_reshapes_are_views(device):
    tensor = device.zeros((4, 3), np.int32)
    tensor[1:3].reshape(-1)[2:4].write([7, 8])
    tensor[-1].write([1, 2, 3])
    assert tensor.numpy().tolist() == [[0, 0, 0], [0, 0, 7], [8, 0, 0], [1, 2, 3]]
    assert [row.shape for row in tensor] == [(3,)] * 4
    assert tensor[3:1].shape == (0, 3)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 24))
def test_a_copy_within_one_buffer_is_a_move(source, target, count):
    device, values = gpucore.pick("cpu"), np.arange(64, dtype=np.uint8)
    tensor = device.asarray(values)
    tensor[target : target + count].copy_from(tensor[source : source + count])
    values[target : target + count] = values[source : source + count].copy()
    np.testing.assert_array_equal(tensor.numpy(), values)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda d, t: d.allocate(-1), gpucore.InvalidArgument, "-1"),
        (lambda d, t: d.allocate(1.5), gpucore.InvalidArgument, "1.5"),
        (lambda d, t: d.empty((2, -3)), gpucore.InvalidArgument, "negative"),
        (lambda d, t: d.empty(2, "datetime64[s]"), gpucore.DtypeMismatch, "datetime64"),
        (lambda d, t: d.empty(33, "q4_0"), gpucore.ShapeMismatch, "blocks of 32"),
        (lambda d, t: d.asarray([[1], [2, 3]]), gpucore.InvalidArgument, "list"),
        (lambda d, t: d.asarray(["a"]), gpucore.DtypeMismatch, "element type"),
        (lambda d, t: t.reshape(4), gpucore.ShapeMismatch, r"\(2, 3\)"),
        (lambda d, t: t[::2], gpucore.InvalidArgument, "step"),
        (lambda d, t: t[0, 1], gpucore.InvalidArgument, "first axis"),
        (lambda d, t: t.write(np.zeros((3, 2))), gpucore.ShapeMismatch, r"\(3, 2\)"),
        (lambda d, t: t.write("text"), gpucore.InvalidArgument, "str"),
        (lambda d, t: t.numpy(np.zeros((2, 3))), gpucore.DtypeMismatch, "float64"),
        (lambda d, t: t.buffer.write("text"), gpucore.InvalidArgument, "str"),
        (lambda d, t: t.buffer.read(out=bytes(4)), gpucore.InvalidArgument, "writable"),
        (lambda d, t: t.buffer.write(b"12345", 20), gpucore.CopyFailed, "5 bytes at offset 20"),
        (lambda d, t: pickle.dumps(t), gpucore.InvalidArgument, "pickled"),
        (lambda d, t: copy.deepcopy(t), gpucore.InvalidArgument, "pickled"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, used, action, error, text):
    tensor = device.asarray(np.ones((2, 3), np.float32))
    with pytest.raises(error, match=text):
        action(device, tensor)
    assert (tensor.numpy() == 1).all()
    assert used() == 24


def test_tensors_move_between_devices_only_when_asked(driver_device):
    cpu = gpucore.pick("cpu")
    here = cpu.asarray([1.0, 2.0], "bfloat16")
    there = here.to(driver_device)
    assert (there.device, there.dtype, there.numpy().tolist()) == (driver_device, "bfloat16", [1, 2])
    with pytest.raises(gpucore.InvalidBuffer, match="cpu:0"):
        there.copy_from(here)


def test_a_large_copy_is_whole_however_it_is_split(device):
    values = np.random.default_rng(0).integers(0, 256, staging.STAGED + staging.PIECE + 13, np.uint8)
    tensor = device.zeros(values.size + 5, np.uint8)
    tensor[5:].write(values)
    assert np.array_equal(tensor[5:].numpy(), values)
    assert not tensor[:5].numpy().any()


def test_an_upload_stops_at_its_sources_error(device):
    def fail(out, position):
        raise OSError("the disk went away")

    buffer = device.allocate(3 * staging.PIECE)
    with pytest.raises(OSError, match="went away"):
        fill_buffers(device, [(buffer, 0, buffer.nbytes, fail)])
    fill_buffers(device, [(buffer, 1, buffer.nbytes - 1, lambda out, position: out.fill(position // staging.PIECE))])
    assert buffer.read(2, 2 * staging.PIECE) == b"\1\2"


def test_the_pool_reuses_blocks_and_keeps_true_books(device, used):
    device.release_cached()
    with device.allocate(100_000, name="first") as buffer:
        handle = buffer.handle
        assert ("first", 100_000) in [(each.name, each.nbytes) for each in device.allocations()]
    assert used() == 0
    assert device.memory().cached >= 100_000
    assert device.allocate(99_999).handle is handle
    device.release_cached()
    assert device.memory().cached == 0


def test_the_current_device_is_per_thread_and_nests(kernel_device):
    cpu, seen = gpucore.pick("cpu"), []

    def other():
        cpu.set_current()
        seen.append(gpucore.current())

    with kernel_device:
        with cpu:
            assert cpu.is_current
        (thread := threading.Thread(target=other)).start()
        thread.join()
        assert (seen, gpucore.current()) == ([cpu], kernel_device)
    assert not kernel_device.is_current


def test_errors_have_stable_codes_and_built_in_types():
    error = gpucore.BudgetExceeded("too much")
    assert str(pickle.loads(pickle.dumps(error))) == "[GPU-E106] BUDGET_EXCEEDED: too much"
    assert isinstance(error, MemoryError)
    assert sorted(kind.code for kind in gpucore.Error.__subclasses__()) == [*range(100, 120), 121, 122, 123]


def test_sizes_read_as_people_write_them():
    assert [parse_size(text) for text in ("16GiB", " 1.5 kb", "7", "2M")] == [16 << 30, 1500, 7, 2_000_000]
    assert format_size(3 << 29) == "1.5 GiB"


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda x: x[4], "has no row 4"),
        (lambda x: x[1.5:], "first axis"),
        (lambda x: x[::0], "first axis"),
        (lambda x: x[np.array([1, 2])], "first axis"),
        (lambda x: x.to("cpu"), "takes a Device"),
        (lambda x: x.buffer.read(-1, out=bytearray(8)), "cannot read -1"),
        (lambda x: x.device.asarray(np.uint8(3), "q8_0"), "uint8 blocks"),
        (lambda x: x.device.pinned(2**58), "OUT_OF_MEMORY"),
    ],
)
def test_a_slip_gets_a_gpucore_error(mock, misuse, text):
    with pytest.raises(gpucore.Error, match=text):
        misuse(mock.zeros((4, 2)))


def test_a_loop_gives_each_row(mock):
    assert [row.numpy().tolist() for row in mock.asarray([[1], [2]])] == [[1], [2]]


def test_a_queued_copy_lets_go_of_its_host_array(device):
    values = np.ones(1000, np.float32)
    device.empty(1000).write(values, wait=False)
    device.synchronize()
    alive = weakref.ref(values)
    del values
    assert alive() is None


def test_a_failed_upload_keeps_no_memory_for_the_collector(mock):
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            fill_buffers(mock, [(mock.allocate(100), 0, 100, lambda out, at: 1 / 0)])
        assert mock.memory().used == 0
    finally:
        gc.enable()


def test_a_thread_can_upload_after_the_main_thread_has_ended():
    script = """if True:
        import threading, gpucore
        from gpucore.core.buffer import fill_buffers

        def work():
            threading.main_thread().join()
            buffer = gpucore.pick("cpu").allocate(2)
            fill_buffers(buffer.device, [(buffer, 0, 2, lambda out, at: out.fill(65))])
            print(buffer.read().decode())

        threading.Thread(target=work).start()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("AA\n", "")
