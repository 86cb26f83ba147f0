"""Pick the best compute device, then run kernels, vector search, embeddings and LLMs on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpucore.core import dtypes
from gpucore.core.buffer import Buffer
from gpucore.core.device import Device
from gpucore.core.dtypes import DType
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
from gpucore.core.features import Feature
from gpucore.core.graph import Graph
from gpucore.core.info import DeviceInfo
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

if TYPE_CHECKING:
    from gpucore import ops
    from gpucore.compiler.bundle import load_bundle
    from gpucore.compiler.kernel import Kernel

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
    "refresh",
    "register",
    "unregister",
]

_ON_FIRST_USE = {"Kernel": "gpucore.compiler.kernel", "load_bundle": "gpucore.compiler.bundle"}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("gpucore.ops")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'gpucore' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(_ON_FIRST_USE[name]), name))
