"""Ranks the candidates for a request and opens the best."""

import os
import warnings
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TypeAlias, get_args

import attrs

from gpucore.core.device import Device, active
from gpucore.core.errors import DeviceNotFound, Error, MockDevice, PluginError, suggest
from gpucore.core.info import DeviceInfo, Kind
from gpucore.registry import environment, inventory, plugins
from gpucore.registry.contract import Backend
from gpucore.registry.request import VARIABLE, MinLevel, Request
from gpucore.registry.verdict import Explanation, FallbackWarning, Verdict

Features: TypeAlias = Iterable[str] | str | None
Rank: TypeAlias = tuple[int, ...]  # the lowest is the best

_KINDS = {kind: place for place, kind in enumerate(get_args(Kind))}
_defaults: dict[str | None, Device] = {}  # what `pick()` gave, by the value of GPUCORE_BACKEND
_warned: set[str] = set()
on_change: list[Callable[[], None]] = []  # called when plugins or devices come or go


def pick(
    backend: str | None = None,
    *,
    require: Features = None,
    min_level: MinLevel = None,
    min_memory: int | str | None = None,
    strict: bool = False,
) -> Device:
    """The best usable device, or raise DeviceNotFound with every candidate's reason.

    `backend` reads "cuda", "cuda:1", "cuda,cpu" or "-opencl", and defaults to GPUCORE_BACKEND.
    `strict` refuses a mock, and refuses the CPU in place of a GPU that cannot be used unless the CPU was named.
    """
    environment.check_names(_backends().values())
    request = _request(backend, require, min_level, min_memory)
    while True:
        verdicts = _rank_all(request, exhaustive=False, preload=True)
        if (info := verdicts.picked) is None:
            raise _refusal(request, verdicts)
        if strict and info.mock:
            raise MockDevice(f"{info.id} is simulated, so it cannot do real work; name a real device")
        faults = [verdict for verdict in verdicts if verdict.faulty] if info.kind == "cpu" else []
        if faults and strict and not request.named:
            advice = f"to run on the CPU all the same, name it: {VARIABLE}={info.backend}"
            raise DeviceNotFound(f"a GPU cannot be used; {advice}\n{Explanation(faults)}", verdicts)
        if device := inventory.open_device(_backends()[info.backend], info):
            _warn_once(faults)
            return device


def current() -> Device:
    """This thread's current device, or with none set, what `pick()` gives."""
    if device := active():
        return device
    choice = os.environ.get(VARIABLE)
    return _defaults.get(choice) or _defaults.setdefault(choice, pick())


def resolve(device: Device | str | None) -> Device:
    """What a `device=` argument means: that device, the one `pick` gives for that name, or else the current one."""
    return device if isinstance(device, Device) else current() if device is None else pick(device)


def explain(
    backend: str | None = None,
    *,
    require: Features = None,
    min_level: MinLevel = None,
    min_memory: int | str | None = None,
) -> Explanation:
    """A verdict on every candidate for the same call of `pick`. Opens nothing."""
    environment.check_names(_backends().values())
    return _rank_all(_request(backend, require, min_level, min_memory), exhaustive=True)


def devices(backend: str | None = None) -> list[DeviceInfo]:
    """The usable devices, best first. Opens nothing."""
    return [verdict.info for verdict in explain(backend) if verdict.usable and verdict.info]


def is_available(
    backend: str | None = None,
    *,
    require: Features = None,
    min_level: MinLevel = None,
    min_memory: int | str | None = None,
) -> bool:
    """Whether the same call of `pick` finds a device. Opens nothing and never raises."""
    try:
        return _rank_all(_request(backend, require, min_level, min_memory), exhaustive=False).picked is not None
    except Error:
        return False


def backend(name: str) -> Backend:
    """The backend of this name, whether or not it has a device here."""
    name = name.strip().lower()
    if found := _backends().get(name):
        return found
    for broken in _broken():
        if broken.backend == name:
            raise PluginError(str(broken))
    raise DeviceNotFound(suggest("backend", name, _backends()))


def register(plugin: object) -> None:
    """Add a module or object with gpucore hooks to this process, as an entry point would."""
    plugins.add(plugin)
    _changed()


def unregister(plugin: object) -> None:
    """Take a plugin's backend out of this process. Ops that it has registered stay."""
    for removed in plugins.remove(plugin):
        refresh(removed.name)


def refresh(name: str) -> None:
    """Forget a backend's devices, so that they are probed and opened afresh. For backends whose devices change."""
    inventory.forget(name)
    _changed()


def _changed() -> None:
    _defaults.clear()
    for forget in on_change:
        forget()


def _backends() -> dict[str, Backend]:
    return {plugin.name: plugin.backend for plugin in plugins.plugins() if plugin.backend}


def _broken() -> list[Verdict]:
    return [
        Verdict(plugin.name, None, plugin.problem, plugin.fix, broken=True)
        for plugin in plugins.plugins()
        if plugin.problem
    ]


def _request(choice: str | None, require: Features, min_level: MinLevel, min_memory: int | str | None) -> Request:
    known = {*_backends(), *(verdict.backend for verdict in _broken())}
    return Request.parse(known, choice, require, min_level, min_memory)


def _rank_all(request: Request, *, exhaustive: bool, preload: bool = False) -> Explanation:
    """Verdicts, best first. Unless `exhaustive`, a backend that could not win is not probed and gets none."""
    backends = _backends()
    usable: list[tuple[Rank, Verdict]] = []
    others: list[Verdict] = []
    for candidate in sorted(backends.values(), key=lambda candidate: _best_rank(request, candidate)):
        if not request.considers(candidate.name):
            others.append(Verdict(candidate.name, None, f"left out by {request.origin}", left_out=True))
            continue
        if not exhaustive and usable and usable[0][0] < _best_rank(request, candidate):
            continue
        likeliest = backends[usable[0][1].backend] if usable else candidate
        for verdict in _apply(request, inventory.verdicts(candidate, likeliest if preload else None)):
            if verdict.usable and verdict.info:
                usable.append((_rank(request, candidate, verdict.info), verdict))
            else:
                others.append(verdict)
        usable.sort(key=lambda ranked: ranked[0])
    return Explanation(
        [*(verdict for _, verdict in usable), *sorted([*others, *_broken()], key=attrgetter("left_out"))]
    )


def _apply(request: Request, verdicts: list[Verdict]) -> Iterable[Verdict]:
    """One backend's verdicts in the light of the request."""
    infos = [verdict.info for verdict in verdicts if verdict.info]
    for term in request.named:
        if infos and term.backend == infos[0].backend and not any(map(term.covers, infos)):
            yield Verdict(term.backend, None, f"has no device {term}, only {', '.join(info.id for info in infos)}")
    for verdict in verdicts:
        if verdict.info and request.preference(verdict.info) is None:
            yield Verdict(verdict.backend, verdict.info, f"left out by {request.origin}", left_out=True)
        elif verdict.info and verdict.usable:
            yield attrs.evolve(verdict, reason=request.shortfall(verdict.info))
        else:
            yield verdict


def _rank(request: Request, owner: Backend, info: DeviceInfo) -> Rank:
    major, minor = info.level
    return request.preference(info) or 0, _KINDS[info.kind], -owner.priority, -major, -minor, -info.memory, info.index


def _best_rank(request: Request, candidate: Backend) -> Rank:
    """A bound on the rank of any device that `candidate` might have."""
    places = (place for place, term in enumerate(request.named) if term.backend == candidate.name)
    return next(places, 0), _KINDS["discrete"], -candidate.priority


def _refusal(request: Request, verdicts: Explanation) -> Error:
    named = {term.backend for term in request.named}
    if named and named.isdisjoint(_backends()):
        return PluginError("\n".join(str(verdict) for verdict in verdicts if verdict.backend in named))
    wanted = f"no usable device for {request.origin}" if named else "no usable device"
    return DeviceNotFound("\n  ".join([wanted, *map(str, verdicts)]), verdicts)


def _warn_once(faults: list[Verdict]) -> None:
    if news := [fault for fault in faults if fault.id not in _warned]:
        _warned.update(fault.id for fault in news)
        warnings.warn(f"running on the CPU, as a GPU cannot be used. {Explanation(news)}", FallbackWarning, 3)
