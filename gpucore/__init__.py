"""Pick the best compute device, then run kernels, vector search, embeddings and LLMs on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpucore.core.errors import (
    BudgetExceeded,
    CompileFailed,
    CopyFailed,
    DeviceLost,
    DeviceNotFound,
    DriverError,
    DtypeMismatch,
    Error,
    FeatureNotSupported,
    FileFormat,
    InferenceFailed,
    InvalidArgument,
    InvalidBuffer,
    LaunchFailed,
    MockDevice,
    NotInitialized,
    NotResident,
    OutOfMemory,
    PluginError,
    ShapeMismatch,
    SyntheticOutput,
    Timeout,
    UnsupportedModel,
    ValidationFailed,
)
from gpucore.core.locking import postponing_forks

if TYPE_CHECKING:
    from gpucore import ops
    from gpucore.compiler.bundle import load_bundle
    from gpucore.compiler.kernel import Kernel
    from gpucore.core import dtypes
    from gpucore.core.buffer import Buffer
    from gpucore.core.device import Device
    from gpucore.core.dtypes import DType
    from gpucore.core.features import Feature
    from gpucore.core.graph import Graph
    from gpucore.core.info import DeviceInfo
    from gpucore.core.profiling import Profile, profile
    from gpucore.core.streams import Event, Stream
    from gpucore.core.tensor import Tensor
    from gpucore.registry import (
        FallbackWarning,
        Verdict,
        current,
        devices,
        explain,
        is_available,
        pick,
        refresh,
        register,
        unregister,
    )

__version__ = "0.1.0"
__all__ = [
    "BudgetExceeded",
    "Buffer",
    "CompileFailed",
    "CopyFailed",
    "DType",
    "Device",
    "DeviceInfo",
    "DeviceLost",
    "DeviceNotFound",
    "DriverError",
    "DtypeMismatch",
    "Error",
    "Event",
    "FallbackWarning",
    "Feature",
    "FeatureNotSupported",
    "FileFormat",
    "Graph",
    "InferenceFailed",
    "InvalidArgument",
    "InvalidBuffer",
    "Kernel",
    "LaunchFailed",
    "MockDevice",
    "NotInitialized",
    "NotResident",
    "OutOfMemory",
    "PluginError",
    "Profile",
    "ShapeMismatch",
    "Stream",
    "SyntheticOutput",
    "Tensor",
    "Timeout",
    "UnsupportedModel",
    "ValidationFailed",
    "Verdict",
    "current",
    "devices",
    "dtypes",
    "explain",
    "is_available",
    "load_bundle",
    "ops",
    "pick",
    "profile",
    "refresh",
    "register",
    "unregister",
]

# The rest loads on first use, so a program that may never touch a device pays nothing for importing this.
_HOMES = {
    "Buffer": "core.buffer",
    "DType": "core.dtypes",
    "Device": "core.device",
    "DeviceInfo": "core.info",
    "Event": "core.streams",
    "Feature": "core.features",
    "Graph": "core.graph",
    "Kernel": "compiler.kernel",
    "Profile": "core.profiling",
    "Stream": "core.streams",
    "Tensor": "core.tensor",
    "load_bundle": "compiler.bundle",
    "profile": "core.profiling",
}
_MODULES = {"dtypes": "core.dtypes", "ops": "ops"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gpucore' has no attribute {name!r}")
    with postponing_forks():
        module = import_module(f"gpucore.{_MODULES.get(name) or _HOMES.get(name, 'registry')}")
    return globals().setdefault(name, module if name in _MODULES else getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
