"""The names a backend author imports."""

from gpucore.core.device import Device
from gpucore.core.features import Feature
from gpucore.core.info import DeviceInfo
from gpucore.core.toolchain import Toolchain
from gpucore.registry import Backend, Unavailable, hookimpl

__all__ = ["Backend", "Device", "DeviceInfo", "Feature", "Toolchain", "Unavailable", "hookimpl"]
