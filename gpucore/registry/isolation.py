"""Calls a function in a child process, so that a driver that crashes or hangs takes only the child with it."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from gpucore.core.errors import InvalidArgument, PluginError
from gpucore.registry.homeless import remove_spare
from gpucore.registry.plugins import FAILURES, describe

T = TypeVar("T")

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from gpucore.registry.isolation import _serve; _serve(sys.argv[1])"


class ChildDied(Exception):
    """The child gave no answer. The text says what it did instead, such as "crashed with SIGSEGV"."""


def probe_timeout() -> float:
    text = os.environ.get("GPUCORE_PROBE_TIMEOUT", "").strip() or "15"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InvalidArgument(f"GPUCORE_PROBE_TIMEOUT is a positive number of seconds, not {text!r}")


def call_in_child(function: Callable[[], T], timeout: float, meanwhile: Callable[[], None] | None = None) -> T:
    """The result of `function`, which must pickle, from a fresh interpreter. `meanwhile` fills the wait."""
    command = [sys.executable, "-c", _BOOT, pickle.dumps(function).hex(), *map(str, sys.path)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # starting BLAS threads is much of NumPy's import
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    )
    try:
        if meanwhile:
            meanwhile()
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
    result: T
    result, failure = pickle.loads(answer)
    if failure:
        raise PluginError(failure)
    return result


def _reap(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck inside a kernel driver cannot be killed
        child.wait(1)


def _serve(request: str) -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    try:
        answer = pickle.dumps((pickle.loads(bytes.fromhex(request))(), ""))
    except FAILURES as error:
        answer = pickle.dumps((None, describe(error)))
    remove_spare()
    channel.write(answer)
    channel.flush()
    os._exit(0)  # drivers also crash and hang while they unload
