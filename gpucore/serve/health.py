"""/health."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import Any

import attrs

from gpucore.core.device import Device
from gpucore.core.errors import Error
from gpucore.llm import LLM
from gpucore.serve.service import Service

_LARGEST_SHOWN = 8  # of allocations
_FRESH_SECONDS = 1.0  # a check waits for the device's work, so however often probes come, they share one


class HealthCheck:
    def __init__(self, services: Sequence[Service[Any, Any]]) -> None:
        self._services = services
        self.devices: list[Device] = list(dict.fromkeys(device for service in services for device in service.devices))
        self._latest: asyncio.Future[dict[str, Any]] | None = None
        self._expires = 0.0

    async def report(self) -> dict[str, Any]:
        stale = time.monotonic() > self._expires or any(device.problem for device in self.devices)
        if self._latest is None or (stale and self._latest.done()):
            self._latest = asyncio.ensure_future(asyncio.to_thread(self._examine))
        return await asyncio.shield(self._latest)

    def _examine(self) -> dict[str, Any]:
        devices, models = list(map(_device, self.devices)), list(map(_model, self._services))
        self._expires = time.monotonic() + _FRESH_SECONDS
        failing = any(part["error"] for part in devices + models)
        return {"status": "failing" if failing else "ok", "devices": devices, "models": models}


def _device(device: Device) -> dict[str, Any]:
    health, error = device.health(), None
    try:
        health.check()
    except Error as failure:
        error = str(failure)
    largest = dict(itertools.islice(health.usage.items(), _LARGEST_SHOWN))
    memory = attrs.asdict(health.memory) | {"largest": largest}
    return {"id": device.id, "name": device.name, "error": error, "memory": memory}


def _model(service: Service[Any, Any]) -> dict[str, Any]:
    model = service.model
    facts: dict[str, Any] = {"id": service.name, "device": model.device.id, "queued": service.queued}
    if isinstance(model, LLM):
        facts["parts"] = _parts(model)
    try:
        model.check_residency()
        return facts | {"resident": True, "bytes": model.nbytes, "error": None}
    except Error as error:
        return facts | {"resident": False, "bytes": None, "error": str(error)}


def _parts(llm: LLM) -> list[dict[str, Any]]:
    def resident(device: Device) -> bool:
        try:
            llm.check_residency(device)
        except Error:
            return False
        return True

    devices = {device.id: device for device in llm.devices}
    return [
        {
            "device": part.device,
            "layers": [part.layers[0], part.layers[-1]],
            "holds": part.holds,
            "bytes": part.weights,
            "resident": resident(devices[part.device]),
        }
        for part in llm.plan.parts
    ]
