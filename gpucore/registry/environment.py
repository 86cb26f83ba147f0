"""Notices a GPUCORE_ variable that nothing reads, which would otherwise leave its setting at the default."""

import os
import re
import warnings
from collections.abc import Collection

from gpucore.core.errors import InvalidArgument
from gpucore.core.locking import postponing_forks
from gpucore.registry.contract import Backend

PREFIX = "GPUCORE_"
SETTINGS = (
    "API_KEY",
    "BACKEND",
    "BUNDLE",
    "CACHE_DIR",
    "CACHE_SIZE",
    "CHECK",
    "CPU_THREADS",
    "KERNEL_LOG",
    "MOCK_DEVICES",
    "PROBE_TIMEOUT",
)
_LIKENESS = 0.8  # as difflib counts it: one wrong letter in five
# What Kubernetes sets for a service named gpucore, and what test suites set for themselves.
_NOT_FOR_US = re.compile(r"_(SERVICE_(HOST|PORT)|PORT($|_\d)|TEST_)")


def check_names(backends: Collection[Backend]) -> None:
    """Refuse a misspelling of a variable that is itself unset. Any other stranger may be the user's own: warn."""
    known = {PREFIX + setting for setting in SETTINGS}.union(*(backend.environment for backend in backends))
    plugins_own = tuple(f"{PREFIX}{backend.name.upper().replace('-', '_')}_" for backend in backends)
    for name in list(os.environ):
        if not name.upper().startswith(PREFIX) or name in known or not os.environ.get(name):
            continue
        if (meant := _nearest(name, known)) and meant not in os.environ:
            raise InvalidArgument(f"{name} is set, but nothing reads it; did you mean {meant}?")
        if not name.startswith(plugins_own) and not _NOT_FOR_US.search(name):
            ours = ", ".join(PREFIX + setting for setting in SETTINGS)
            warnings.warn(f"{name} is set, but gpucore reads only {ours}", RuntimeWarning, stacklevel=3)


def _nearest(name: str, known: Collection[str]) -> str | None:
    with postponing_forks():
        import difflib

    endings = [each.removeprefix(PREFIX) for each in known if each.startswith(PREFIX)]
    matches = difflib.get_close_matches(name.upper().removeprefix(PREFIX), endings, 1, _LIKENESS)
    return PREFIX + matches[0] if matches else None
