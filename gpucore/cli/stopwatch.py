"""Timing a call on a device, and checking what it gave."""

import time
from collections.abc import Callable

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, TypeLike, dtype_of
from gpucore.core.errors import ValidationFailed

PATIENCE = 0.3  # seconds for one figure, which outlasts a clock's ramp and other libraries' spinning threads


def fastest(device: Device, call: Callable[[], object], repeat: int = 1) -> float:
    """Seconds a call, in the best round. The first two may compile or record, so they use up no patience."""

    def one_round() -> float:
        started = time.perf_counter()
        for _ in range(repeat):
            call()
        device.synchronize()
        return time.perf_counter() - started

    best, deadline = min(one_round(), one_round()), time.perf_counter() + PATIENCE
    while time.perf_counter() < deadline:
        best = min(best, one_round())
    return best / repeat


def noise(*shape: int, dtype: TypeLike = np.float32) -> Array:
    """From -0.5 to 0.5. Zeros would run faster than real data does."""
    values = np.random.default_rng(shape).random(shape, np.float32)
    values -= 0.5
    return values.astype(dtype_of(dtype).storage, copy=False)


def expect(right: bool, action: str) -> None:
    if not right:
        raise ValidationFailed(f"{action} gave a wrong result; run gpucore doctor")


def expect_close(ours: Array, wanted: Array, tolerance: float, action: str) -> None:
    expect(bool(np.linalg.norm(ours - wanted) <= tolerance * np.linalg.norm(wanted)), action)
