"""These need no GPU. gpucore runs the same kernel on the CPU, and on any GPU that is there too."""

import sys

import numpy as np
import pytest
from fast_blur import blur
from fast_blur.kernels import box_blur

import gpucore

DEVICES = [info.id for info in gpucore.devices() if "kernels" in info.features]
DOT = np.pad([[9]], 2)
BLURRED = np.pad(np.ones((3, 3)), 1)


@pytest.mark.parametrize("device", DEVICES)
def test_the_kernel_matches_numpy_and_stays_in_bounds(device):
    report = box_blur.check(device)
    assert report, report


@pytest.mark.parametrize("device", [None, *DEVICES])
def test_a_dot_becomes_a_square(device):
    np.testing.assert_allclose(blur(DOT, device=device), BLURRED, rtol=1e-6)


def test_it_works_without_gpucore(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpucore", None)
    np.testing.assert_allclose(blur(DOT), BLURRED, rtol=1e-6)
