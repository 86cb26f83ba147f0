"""Switches checked mode on, for kernels that were not made with it."""

import contextlib
import os
import threading
from collections.abc import Iterator

from gpucore.core.errors import InvalidArgument

threads: list[int] = []  # those within `checking()`. A launch tests only whether there are any.


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Within it, every portable kernel that this thread launches is checked."""
    threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        threads.remove(thread)


def wanted_here() -> bool:
    return threading.get_ident() in threads


def wanted_everywhere() -> bool:
    value = os.environ.get("GPUCORE_CHECK", "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InvalidArgument(f"GPUCORE_CHECK is 1 or 0, not {value!r}")
    return value in ("1", "true", "yes", "on")
