"""What each backend has on this machine: probed once, and each device opened once."""

import contextvars
import functools
import os
from collections.abc import Callable

import attrs

from gpucore.core.device import Device, hand_over
from gpucore.core.errors import NotInitialized, PluginError
from gpucore.core.info import DeviceInfo
from gpucore.core.locking import awaited_by_forks
from gpucore.registry.contract import Backend, Unavailable
from gpucore.registry.plugins import FAILURES, describe
from gpucore.registry.verdict import Verdict


@attrs.define
class _Probed:
    environment: list[str | None]  # the values of the backend's variables when it was probed
    verdicts: list[Verdict]
    opened: dict[int, Device] = attrs.Factory(dict)


_lock = awaited_by_forks()  # probing and opening import drivers, and start them
_probed: dict[str, _Probed] = {}


def verdicts(backend: Backend, to_preload: Backend | None = None) -> list[Verdict]:
    """A verdict on each device of `backend`. Any wait for a child is spent preloading `to_preload`."""
    environment = [os.environ.get(name) for name in backend.environment]
    with _lock:
        probed = _probed.get(backend.name)
        # A driver reads its variables once, so they stop mattering when a device is open.
        if probed is None or (probed.environment != environment and not probed.opened):
            probed = _probed[backend.name] = _Probed(environment, _probe(backend, to_preload))
        return list(probed.verdicts)


def open_device(backend: Backend, info: DeviceInfo) -> Device | None:
    """The one Device for `info`. If it does not open, None, and its verdict says why from then on."""
    with _lock:
        probed = _probed[backend.name]
        if info.index not in probed.opened:
            for sibling in probed.opened.values():
                if isinstance(sibling.problem, NotInitialized):  # the driver was started before a fork
                    sibling.check()
            try:
                device = backend.open(info)
                if not isinstance(device, Device):
                    raise PluginError(f"open returned {device!r}, not a Device")
                probed.opened[info.index] = hand_over(device)
            except FAILURES as error:
                reason, fix = (error.reason, error.fix) if isinstance(error, Unavailable) else (describe(error), "")
                failed = Verdict(backend.name, info, f"failed to open: {reason}", fix, faulty=info.kind != "cpu")
                probed.verdicts = [failed if verdict.info == info else verdict for verdict in probed.verdicts]
        return probed.opened.get(info.index)


def opened() -> list[Device]:
    with _lock:
        return [device for probed in _probed.values() for device in probed.opened.values()]


def forget(name: str) -> None:
    with _lock:
        _probed.pop(name, None)


def _probe(backend: Backend, to_preload: Backend | None) -> list[Verdict]:
    from gpucore.registry import isolation

    def probe() -> list[Verdict]:
        isolation.to_preload.set(to_preload)
        backend.precheck()
        return isolation.ask_driver(backend.name, listing) if backend.isolated else listing()

    isolation.probe_timeout()  # a bad value is the user's error, and no backend's
    listing = functools.partial(_guarded, backend, functools.partial(_list_devices, backend))
    return contextvars.copy_context().run(_guarded, backend, probe)


def _list_devices(backend: Backend) -> list[Verdict]:
    infos = list(backend.probe())
    if not infos:
        raise Unavailable("has no devices")
    for info in infos:
        if not isinstance(info, DeviceInfo) or info.backend != backend.name:
            raise PluginError(f"it returned {info!r}, not a DeviceInfo with backend={backend.name!r}")
    if len({info.index for info in infos}) < len(infos):
        raise PluginError("it gave two devices the same index")
    return [Verdict(i.backend, i, i.problem, i.fix, bool(i.problem) and i.kind != "cpu") for i in infos]


def _guarded(backend: Backend, step: Callable[[], list[Verdict]]) -> list[Verdict]:
    try:
        return step()
    except Unavailable as error:
        return [Verdict(backend.name, None, error.reason or "is unavailable", error.fix, error.faulty)]
    except FAILURES as error:
        # It may be hiding a GPU, so falling back to the CPU is not quiet.
        return [Verdict(backend.name, None, f"its probe failed: {describe(error)}", faulty=True)]
