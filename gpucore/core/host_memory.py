"""How much of the host's memory this process may have: the machine's, within its cgroups and `ulimit`."""

import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

if sys.platform == "linux":
    import resource

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Files(NamedTuple):
    """What one version of cgroups calls things."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # rows of memory.stat; the kernel drops these pages before it kills


_V1 = _Files(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Files("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


class _Cgroup(NamedTuple):
    folder: Path
    files: _Files
    limit: int

    def free(self) -> int:
        stat = dict(line.split() for line in system_file(self.folder / "memory.stat").splitlines())
        page_cache = sum(int(stat.get(row, 0)) for row in self.files.page_cache)
        return self.limit - int(system_file(self.folder / self.files.usage) or 0) + page_cache


def total() -> int:
    """The most that this process could ever hold."""
    return min([psutil.virtual_memory().total, *(group.limit for group in _cgroups()), *_ulimits().values()])


def free(allocated: int) -> int:
    """What it could still take. Of the bytes `allocated` so far, the system counts only those that were written."""
    room = min([psutil.virtual_memory().available, *(group.free() for group in _cgroups())])
    usage = psutil.Process().memory_info()
    unwritten = max(0, allocated - (usage.rss - getattr(usage, "shared", 0)))
    return max(0, min([room - unwritten, *(limit - getattr(usage, name) for name, limit in _ulimits().items())]))


def _ulimits() -> dict[str, int]:
    """`ulimit -v` and `-d`, by psutil's name for what each one caps. Only Linux enforces them."""
    if sys.platform != "linux":
        return {}
    limits = {"vms": resource.getrlimit(resource.RLIMIT_AS)[0], "data": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


@cache
def _cgroups() -> list[_Cgroup]:
    """The process's own group and those above it, where they allow less than the machine has."""
    found, machine = [], psutil.virtual_memory().total
    for line in system_file(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, group = _V1 if controllers else _V2, Path(path.lstrip("/"))
        for folder in (_MOUNT / files.folder / each for each in (group, *group.parents)):
            limits = [int(text) for name in files.limits if (text := system_file(folder / name).strip()).isdigit()]
            if limits and min(limits) < machine:
                found.append(_Cgroup(folder, files, min(limits)))
    return found


def system_file(path: Path | str) -> str:
    """Its text, or none where this system lacks it."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""
