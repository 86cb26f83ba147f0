import gc
import weakref

import numpy as np
import pytest

import gpucore
from gpucore import ops

# About 50 ms of work before it writes, so that a missing wait shows.
SLOW = """
extern "C" __global__ void slow(float* x) {
    long long start = clock64();
    while (clock64() - start < 100000000) {}
    x[threadIdx.x] = 7;
}"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return gpucore.pick(request.param)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_torch_shares_memory_both_ways(device, name):
    torch = pytest.importorskip("torch")
    ours = device.asarray([[1, 0], [0, 0]], name)
    theirs = torch.from_dlpack(ours[1:])
    assert (theirs.dtype, theirs.data_ptr()) == (getattr(torch, name), ours[1:].address)
    theirs[0, 1] = 1
    assert ours.numpy().tolist() == [[1, 0], [0, 1]]
    back = device.from_dlpack(theirs)
    assert (back.dtype, back.shape, back.address) == (ours.dtype, (1, 2), theirs.data_ptr())


def test_jax_shares_memory_both_ways(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    ours = device.asarray(np.arange(64, dtype=np.float32))
    theirs = jax.dlpack.from_dlpack(ours)
    assert theirs.unsafe_buffer_pointer() == ours.address
    doubled = theirs * 2
    back = device.from_dlpack(doubled)
    assert back.address == doubled.unsafe_buffer_pointer()
    assert ops.sum(back).numpy() == 64 * 63


def test_numpy_sees_the_cpus_memory_and_keeps_it_after_free():
    cpu = gpucore.pick("cpu")
    ours = cpu.zeros(300)
    for theirs in (np.asarray(ours), np.from_dlpack(ours)):
        assert theirs.ctypes.data == ours.address
    ours.free()
    cpu.asarray(np.ones(300, np.float32))
    assert not theirs.any()


def test_what_cannot_be_shared_says_why():
    cpu, values = gpucore.pick("cpu"), np.zeros((4, 4), np.float32)
    with pytest.raises(gpucore.InvalidArgument, match="contiguous"):
        cpu.from_dlpack(values.T)
    with pytest.raises(gpucore.InvalidArgument, match="asarray"):
        cpu.from_dlpack([1, 2])


def test_read_only_memory_is_never_written():
    values = np.frombuffer(bytes(16), np.float32)
    tensor = gpucore.pick("cpu").from_dlpack(values)
    assert ops.add(tensor, 1, out=tensor).numpy().all()
    assert not values.any()


def test_two_imports_of_one_array_are_known_to_overlap():
    cpu, values = gpucore.pick("cpu"), np.eye(4, dtype=np.float32)
    a, b = cpu.from_dlpack(values), cpu.from_dlpack(values)
    with pytest.raises(gpucore.InvalidArgument, match="overlaps"):
        ops.matmul(a, a, out=b)


def test_a_device_without_dlpack_copies_for_numpy(driver_device):
    tensor = driver_device.asarray([1, 2])
    assert np.asarray(tensor).tolist() == [1, 2]
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tensor, copy=False)


def test_cupy_shares_memory_by_both_protocols_and_keeps_it(cuda):
    import cupy

    for share in (cupy.from_dlpack, cupy.asarray):
        ours = cuda.asarray(np.arange(300, dtype=np.float32))
        theirs = share(ours)
        assert theirs.data.ptr == ours.address == cuda.asarray(theirs).address
        ours.free()
        del ours
        gc.collect()
        cuda.zeros(300)
        assert theirs.get()[299] == 299


def test_a_producer_still_writing_on_its_own_stream_is_waited_for(cuda):
    import cupy

    slow = cupy.RawKernel(SLOW, "slow")
    ops.add(cuda.zeros(32), 1)  # compiled before the race
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = cupy.zeros(32, np.float32)
        slow((1,), (32,), (theirs,))
        total = ops.add(cuda.from_dlpack(theirs), 1)
        assert cupy.cuda.get_current_stream() == stream
    assert (total.numpy() == 8).all()


def test_a_consumer_on_its_own_stream_waits_for_our_work(cuda):
    torch = pytest.importorskip("torch")
    torch.zeros(32, device="cuda").add(1)  # loaded before the race
    ours, theirs, slow = cuda.stream(), torch.cuda.Stream(), gpucore.Kernel(SLOW)
    for queue in (ours, cuda):
        x = cuda.zeros(32)
        cuda.synchronize()
        with queue, torch.cuda.stream(theirs):
            slow(x, grid=1, block=32)
            assert torch.from_dlpack(x).add(1).tolist() == [8] * 32
            assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (theirs, 0)


def test_a_producer_from_before_versioned_capsules_is_shared():
    values = np.zeros(3, np.float32)

    class Old:
        __dlpack_device__ = values.__dlpack_device__

        def __dlpack__(self, stream=None):
            return values.__dlpack__(stream=stream)

    gpucore.pick("cpu").from_dlpack(Old()).write([1, 2, 3])
    assert values.tolist() == [1, 2, 3]


def test_the_cuda_interface_holds_the_memory_once_however_often_it_is_read(mock):
    mock.dlpack_device = (2, 0)
    x = mock.zeros(4)
    addresses = {x.__cuda_array_interface__["data"][0] for _ in range(100)}
    assert addresses == {x.address} and not weakref.getweakrefs(x.buffer)
    x.free()
    assert mock.memory().used == 16
    del x
    assert mock.memory().used == 0
