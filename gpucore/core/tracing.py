"""Says what each piece of work is, to the graph that records it or the profile that times it.

Hot paths test `watchers` and nothing else. While it is empty, work goes straight to the backend, unnamed.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from gpucore.core.driver import Driver
from gpucore.core.lease import Lease
from gpucore.core.work import Kind, Recording, Scope, Step, Work


class Profiler(Protocol):
    expand_graphs: bool

    def time(self, device: Driver, work: Work, profiles: Sequence[Any]) -> None: ...


# Every open recording and profile, of any thread. Held weakly, so that one which an interrupt leaves here can still go.
watchers: set[weakref.ref[Recording | Profiler]] = set()
profiles: list[Profiler] = []


class _ThreadState(threading.local):
    scopes: tuple[Scope, ...] = ()
    untimed = False


thread = _ThreadState()


def watch(watcher: Recording | Profiler) -> None:
    watchers.add(weakref.ref(watcher, watchers.discard))


def unwatch(watcher: Recording | Profiler) -> None:
    watchers.discard(weakref.ref(watcher))


def within_op(name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an op's implementation, so that the work it queues belongs to the op."""
    outer = thread.scopes
    try:
        thread.scopes = (*outer, Scope("op", name))
        return run(*args, **kwargs)
    finally:
        thread.scopes = outer


def queue(device: Driver, step: Step, leases: Iterable[Lease | None], kind: Kind, name: str, nbytes: int = 0) -> None:
    """Record `step` if this thread is recording, or else run it."""
    work = Work(step, kind, name, nbytes, thread.scopes)
    if recording := device.local.recording:
        recording.work.append(work)
        recording.leases.update(leases)
    else:
        run(device, work)


def run(device: Driver, work: Work) -> None:
    """Run `work`, and time it for each open profile."""
    if not thread.untimed and (listening := tuple(profiles)):
        listening[0].time(device, work, listening)
    else:
        device.call(work.step)


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Keep profiles from this thread's work, which is being captured or is part of a step that they time."""
    before = thread.untimed
    try:
        thread.untimed = True
        yield
    finally:
        thread.untimed = before


def copy_now(device: Driver, name: str, nbytes: int, raw: Callable[..., object], *args: Any) -> None:
    """Call a copy that waits, and so is never recorded."""
    if profiles:
        run(device, Work(lambda: raw(*args), "copy", name, nbytes, thread.scopes))
    else:
        device.call(raw, *args)


def name_of(step: Step) -> str:
    """What to call a step that a backend submits: the name of its function, or its own `__name__`."""
    function = getattr(step, "func", step)  # of a partial
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return thread.scopes[-1].name if thread.scopes else "step"
    return name.lstrip("_")
