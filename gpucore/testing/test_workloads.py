"""Which workloads a device can run. Each is tried there, and on the NumPy definitions to see what it needs."""

import functools
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pytest

import gpucore
from gpucore import Device, DeviceInfo, Feature, ops
from gpucore.core.dtypes import Array
from gpucore.core.host import HostDevice
from gpucore.testing.workloads import WORKLOADS

_MOST_ERROR = 0.02  # relative, over a whole result: room for float16 and int8 activations, but not for a wrong op


class Reference(NamedTuple):
    result: Array
    ops_called: frozenset[str]


class Trial(NamedTuple):
    status: Literal["runs", "cannot run", "not tried", "FAILS"]
    reason: str = ""


def _run(workload: str, device: Device) -> Array:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return WORKLOADS[workload](device, Path(folder))


@functools.cache
def _reference(workload: str) -> Reference:
    device = HostDevice(DeviceInfo(backend="numpy", name="NumPy", memory="4GiB", features=[Feature.HOST_VIEW]))
    with gpucore.profile() as profile:
        result = _run(workload, device)
    return Reference(result, frozenset(record.name for record in profile.records if record.kind == "op"))


def _lacks(device: Device, op: str) -> bool:
    return all(each.unfit_device(device) for each in ops.table[op].implementations(device))


@functools.cache
def _try(workload: str, device: Device) -> Trial:
    try:
        reference = _reference(workload)
    except gpucore.FeatureNotSupported as error:  # an extra is not installed
        return Trial("not tried", error.message)
    try:
        result = _run(workload, device)
    except gpucore.FeatureNotSupported as error:
        missing = sorted(op for op in reference.ops_called if _lacks(device, op))
        return Trial("cannot run", f"it lacks {', '.join(missing)}" if missing else error.message)
    distance = np.linalg.norm(result - reference.result) / np.linalg.norm(reference.result)
    if not distance <= _MOST_ERROR:
        return Trial("FAILS", f"its result is {distance:.1%} away from that of the NumPy definitions")
    return Trial("runs")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_workload_matches_the_definitions(device: Device, workload: str, request: pytest.FixtureRequest) -> None:
    trial = Trial("FAILS", "it raised an error")
    try:
        trial = _try(workload, device)
    finally:
        line = f"{workload:<21}{trial.status}" + (f": {trial.reason}" if trial.reason else "")
        request.node.user_properties.append(("workload", f"{device.id} {line}"))
    assert trial.status != "FAILS", trial.reason
    if trial.status != "runs":
        pytest.skip(f"unsupported: {trial.reason}")


def test_the_device_can_run_some_workload(device: Device) -> None:
    if not any(_try(workload, device).status == "runs" for workload in WORKLOADS):
        pytest.fail(f"{device.id} can run no workload; the summary lists what each one needs", pytrace=False)
