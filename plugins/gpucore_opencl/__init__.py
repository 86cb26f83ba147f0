"""The OpenCL backend, on PyOpenCL."""

from typing import Any

from gpucore.plugin import Backend, hookimpl
from gpucore_opencl.backend import OpenclBackend


@hookimpl
def gpucore_backend() -> Backend:
    return OpenclBackend()


@hookimpl
def gpucore_register_ops(ops: Any) -> None:
    """Add this backend's tuned implementations. Runs on every machine, so it imports nothing heavy."""
