from functools import cache

import attrs
import pytest

import gpucore

HOPPER = {"cuda.dependent_launch", "cuda.bulk_copy", "cuda.clusters", "cuda.wgmma"}
MASKS = {"as_it_is": set(), "like_ampere": HOPPER, "like_turing": HOPPER | {"async_copy"}}


@cache
def _masked(name):
    device = gpucore.pick("cuda")
    return type(device)(attrs.evolve(device.info, features=device.features - MASKS[name])) if MASKS[name] else device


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
