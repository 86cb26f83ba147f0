"""The names a backend author imports. Beside the classes and functions:

- `hookimpl` marks a plugin's `gpucore_backend` and `gpucore_register_ops`.
- `Array` is the type of a NumPy array.
- `Step` is the type of a function with no arguments that queues work, as `Device.submit` takes.
- `Geometry` is the type of a launch's sizes, as a `Launcher` gets them.
- `tree` and `intrinsics` are what an `Emitter` reads, and `cache` keeps compiled code on disk.
- `quants` describes the quantised types, and `host_memory` says how much of the host's memory the process may use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gpucore.compiler import cache
from gpucore.compiler.cache import cache_dir
from gpucore.compiler.emitter import Emitter
from gpucore.core import quants
from gpucore.core.buffer import Buffer, lasting_buffer
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.features import Feature
from gpucore.core.host import HostDevice
from gpucore.core.info import DeviceInfo
from gpucore.core.lease import Lease
from gpucore.core.locking import awaited_by_forks, cached_property, postponing_forks
from gpucore.core.queues import drain, on_queue
from gpucore.core.toolchain import Entry, Geometry, Launcher, Toolchain
from gpucore.core.work import Step
from gpucore.registry import Backend, Unavailable
from gpucore.registry.driver_cache import writable_cache
from gpucore.registry.hooks import hookimpl
from gpucore.registry.isolation import ask_driver

if TYPE_CHECKING:
    from gpucore.compiler import intrinsics, tree
    from gpucore.core import host_memory
else:
    _LAZY = {"intrinsics": "gpucore.compiler", "tree": "gpucore.compiler", "host_memory": "gpucore.core"}

    def __getattr__(name: str) -> Any:
        """Only a process that uses them pays for these."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with postponing_forks():
            return importlib.import_module(f"{_LAZY[name]}.{name}")


__all__ = [
    "Array",
    "Backend",
    "Buffer",
    "Device",
    "DeviceInfo",
    "Emitter",
    "Entry",
    "Feature",
    "Geometry",
    "HostDevice",
    "Launcher",
    "Lease",
    "Step",
    "Toolchain",
    "Unavailable",
    "ask_driver",
    "awaited_by_forks",
    "cache",
    "cache_dir",
    "cached_property",
    "drain",
    "hookimpl",
    "host_memory",
    "intrinsics",
    "lasting_buffer",
    "on_queue",
    "postponing_forks",
    "quants",
    "tree",
    "writable_cache",
]
