"""Simulated devices, for tests. There are none until `simulate` or GPUCORE_MOCK_DEVICES gives some."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import gpucore
from gpucore.plugin import Backend, Device, DeviceInfo, Feature, hookimpl
from gpucore_mock.device import SimulatedDevice

__all__ = ["SimulatedDevice", "simulate"]

VARIABLE = "GPUCORE_MOCK_DEVICES"
_DEFAULTS = {"name": "Mock", "kind": "discrete", "memory": 1 << 30, "features": {Feature.HOST_VIEW}}


class MockBackend(Backend):
    api_version = 1
    environment = (VARIABLE,)

    def __init__(self, name: str) -> None:
        self.name = name
        self.specs: Sequence[Mapping[str, Any]] | None = None

    def probe(self) -> list[DeviceInfo]:
        specs = _specs_from_environment() if self.specs is None else self.specs
        common = {**_DEFAULTS, "backend": self.name, "mock": True}
        return [DeviceInfo(**{**common, "index": index, **spec}) for index, spec in enumerate(specs)]

    def open(self, info: DeviceInfo) -> Device:
        return SimulatedDevice(info)


def _specs_from_environment() -> Sequence[Mapping[str, Any]]:
    text = os.environ.get(VARIABLE, "").strip() or "[]"
    with contextlib.suppress(ValueError):
        specs = json.loads(text)
        if isinstance(specs, list) and all(isinstance(spec, dict) for spec in specs):
            return specs
    raise gpucore.InvalidArgument(f"{VARIABLE} is a JSON list with an object for each device, not {text!r}")


_backend = MockBackend("mock")


@hookimpl
def gpucore_backend() -> Backend:
    return _backend


@contextlib.contextmanager
def simulate(*specs: Mapping[str, Any], backend: str = "mock", priority: int = 0) -> Iterator[None]:
    """Within the block, `backend` has one device for each mapping of DeviceInfo fields."""
    with contextlib.ExitStack() as stack:
        if backend == _backend.name:
            owner = _backend
            gpucore.register(sys.modules[__name__])  # it may be importable without being installed
        else:
            owner = MockBackend(backend)
            plugin = SimpleNamespace(gpucore_backend=hookimpl(lambda: owner))
            gpucore.register(plugin)
            stack.callback(gpucore.unregister, plugin)
        stack.callback(_equip, owner, owner.specs, owner.priority)
        _equip(owner, specs, priority)
        yield


def _equip(backend: MockBackend, specs: Sequence[Mapping[str, Any]] | None, priority: int) -> None:
    backend.specs, backend.priority = specs, priority
    gpucore.refresh(backend.name)
