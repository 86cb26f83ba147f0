"""Devices to test on. A test that takes `device` runs on each that this machine has."""

import gc
import os
import signal

import pytest
from hypothesis import settings

import gpucore
import gpucore_mock

os.environ.setdefault("GPUCORE_PROBE_TIMEOUT", "100")  # on a loaded machine, one slow probe would fail many tests
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# The backend, and whether the device is a GPU.
PLACES = {"cpu": ("cpu", False), "opencl": ("opencl", False), "cuda": ("cuda", True), "opencl_gpu": ("opencl", True)}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, tests that lack a GPU")
    parser.addoption("--require-opencl", action="store_true", help="the same for OpenCL on the CPU")


def _missing(config, reason, gpu):
    (pytest.fail if config.getoption("--require-gpu" if gpu else "--require-opencl") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
        pytest.skip("runs only with -m slow")
    if item.get_closest_marker("gpu") and not gpucore.is_available("cuda"):
        _missing(item.config, "needs an NVIDIA GPU", gpu=True)


def _fixture(*places):
    params = [pytest.param(place, marks=[pytest.mark.gpu] * PLACES[place][1]) for place in places]

    @pytest.fixture(params=params)
    def open_device(request):
        backend, gpu = PLACES[request.param]
        found = [info for info in gpucore.devices() if info.backend == backend and (info.kind != "cpu") == gpu]
        if not found:
            _missing(request.config, f"needs {backend} on a {'GPU' if gpu else 'CPU'}", gpu)
        device = gpucore.pick(found[0].id)
        yield device
        device.set_budget(None)

    return open_device


device = _fixture(*PLACES)
kernel_device = _fixture(*PLACES)
driver_device = _fixture("opencl", "cuda", "opencl_gpu")  # whose memory the host cannot see
cuda = _fixture("cuda")
opencl = _fixture("opencl", "opencl_gpu")


@pytest.fixture
def used(device):
    """Gives the bytes that the test has come to use on `device`."""
    gc.collect()
    before = device.memory().used
    return lambda: device.memory().used - before


@pytest.fixture
def mock():
    """A fresh simulated device of 64 MiB that puts queued work off until something waits for it."""
    with gpucore_mock.simulate({"memory": "64MiB", "features": {"host_view", "streams", "dlpack"}}):
        yield gpucore.pick("mock")
