"""Calls a function in a child process, so that a driver that crashes or hangs takes only the child with it."""

import contextlib
import functools
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gpucore.core.errors import InvalidArgument, PluginError
from gpucore.registry.contract import Backend, Unavailable
from gpucore.registry.driver_cache import remove_temporary_cache
from gpucore.registry.plugins import FAILURES

if TYPE_CHECKING:
    from subprocess import Popen

T = TypeVar("T")

_LONGEST_WAIT = 86_400  # seconds; the system's timeouts overflow at 24 days

to_preload: ContextVar[Backend | None] = ContextVar("to_preload", default=None)  # preloaded during any wait for a child


class ChildDied(Exception):
    """The child gave no answer. The text says what it did instead, such as "crashed with SIGSEGV"."""


def probe_timeout() -> float:
    text = os.environ.get("GPUCORE_PROBE_TIMEOUT", "").strip() or "15"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), _LONGEST_WAIT)
    raise InvalidArgument(f"GPUCORE_PROBE_TIMEOUT is a positive number of seconds, not {text!r}")


def ask_driver(backend: str, job: Callable[[], Any] | Path) -> Any:
    """What a function returns in a child process, or raise Unavailable if the driver of `backend` kills the child.

    `job` may be a script with a function `report`. If that imports only the standard library, it starts much sooner.
    """
    try:
        return call_in_child(job, probe_timeout())
    except ChildDied as death:
        fix = f"reinstall the driver, or leave it out with GPUCORE_BACKEND=-{backend}"
        raise Unavailable(f"its driver {death} while listing devices", fix, faulty=True) from None


def call_in_child(job: Callable[[], Any] | Path, timeout: float) -> Any:
    """The job and its result must pickle."""
    import runpy
    import subprocess

    if getattr(sys, "frozen", False):  # its executable is no interpreter
        return runpy.run_path(str(job))["report"]() if isinstance(job, Path) else job()
    request = pickle.dumps(str(job) if isinstance(job, Path) else functools.partial(_then_clean_up, job))
    flags = "-PE" if sys.flags.ignore_environment else "-P"  # a program that embeds us may have another's PYTHONHOME
    command = [sys.executable, flags, str(Path(__file__).with_name("child.py")), request.hex(), *map(str, sys.path)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # starting BLAS threads is much of NumPy's import
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    )
    try:
        if backend := to_preload.get():
            with contextlib.suppress(*FAILURES):  # `open` meets the same failure, and reports it
                backend.preload()
        answer, log = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ChildDied(f"gave no answer in {timeout:g} s") from None
    finally:
        _reap(child)
    if not answer:
        last_line = "".join(f" ({line})" for line in log.decode(errors="replace").strip().splitlines()[-1:])
        status = child.returncode
        ending = f"crashed with {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise ChildDied(ending + last_line)
    result, failure = pickle.loads(answer)
    if failure:
        raise PluginError(failure)
    return result


def _then_clean_up(function: Callable[[], T]) -> T:
    try:
        return function()
    finally:
        remove_temporary_cache()


def _reap(child: "Popen[bytes]") -> None:
    from subprocess import TimeoutExpired

    child.kill()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
    with contextlib.suppress(TimeoutExpired):  # a process stuck inside a kernel driver cannot be killed
        child.wait(1)
