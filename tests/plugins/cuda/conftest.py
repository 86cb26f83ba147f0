from functools import cache

import attrs
import pytest

import gpucore
from gpucore_cuda.toolchain import Nvrtc

HOPPER = {"cuda.dependent_launch", "cuda.bulk_copy", "cuda.clusters", "cuda.wgmma"}
# The features to hide, the PTX to compile, which the driver finishes for the card at hand, and KiB of shared memory.
MASKS = {
    "as_it_is": None,
    "like_ampere": (HOPPER, "compute_80", 99),
    "like_turing": (HOPPER | {"async_copy"}, "compute_75", 64),
}


@cache
def _masked(name):
    device = gpucore.pick("cuda")
    if MASKS[name] is None:
        return device
    hidden, target, shared = MASKS[name]
    older = type(device)(attrs.evolve(device.info, features=device.features - hidden))
    older.toolchain = Nvrtc(target) if device.level >= (8, 0) else device.toolchain
    older.max_shared = min(device.max_shared, 1024 * shared)
    return older


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in MASKS])
def card(request):
    """The NVIDIA card, and the same without the features that older ones lack."""
    return _masked(request.param)


@pytest.fixture
def passes():
    """Checks an op on examples, which must reach a tuned implementation."""

    def check(op, device, examples=None):
        report = op.check(device, examples)
        assert report, [f"{each.implementation}: {each.detail}" for each in report.having("failed")]
        assert any("gpucore_cuda.llm" in outcome.implementation for outcome in report.having("passed"))

    return check
