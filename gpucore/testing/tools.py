"""What the suite's modules share."""

import numpy as np
import pytest

from gpucore import Buffer, Device


def noise(nbytes: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(nbytes)


def holding(device: Device, data: bytes) -> Buffer:
    buffer = device.allocate(len(data), "conformance")
    buffer.write(data)
    return buffer


def expect_bytes(buffer: Buffer, wanted: bytes) -> None:
    """Says where they differ, as a diff of megabytes would take minutes."""
    got = buffer.read()
    if got != wanted:
        wrong = np.flatnonzero(np.frombuffer(got, np.uint8) != np.frombuffer(wanted, np.uint8))
        pytest.fail(f"{wrong.size} of {len(wanted)} bytes are wrong, from offset {wrong[0]} to {wrong[-1]}")


def need(device: Device, feature: str) -> None:
    if not device.supports(feature):
        pytest.skip(f"unsupported: {device.id} does not claim {feature}")
