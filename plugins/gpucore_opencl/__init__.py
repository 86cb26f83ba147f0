"""The OpenCL backend, on PyOpenCL."""

from gpucore.plugin import Backend, hookimpl
from gpucore_opencl.backend import OpenclBackend


@hookimpl
def gpucore_backend() -> Backend:
    return OpenclBackend()
