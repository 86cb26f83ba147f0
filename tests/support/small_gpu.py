"""An OpenCL device that stands in for the least of the GPUs, whatever it really is."""

import attrs

import gpucore_opencl.device
from gpucore.ops.dispatch.launching import LEAST_BLOCK
from gpucore_opencl.device import OpenclDevice

SHARED = 28 << 10  # of 32 KB, if the driver keeps some


class SmallGpu(OpenclDevice):
    """Ops launch as on a GPU. It claims blocks of 256, but no kernel gets more than 32 threads, or a double."""

    def __init__(self, info, native):
        super().__init__(attrs.evolve(info, kind="integrated", features=info.features - {"fp64"}), native)
        self.toolchain.max_threads, self.toolchain.max_shared = 256, SHARED
        self.toolchain.version += " without doubles"
        compile = self.toolchain.compile
        self.toolchain.compile = lambda source, options: compile("#undef cl_khr_fp64\n" + source, options)

    def raw_load(self, binary, entry):
        launcher = super().raw_load(binary, entry)
        launcher.max_threads = min(launcher.max_threads, LEAST_BLOCK)
        return launcher


def pytest_configure():
    """With this module in PYTEST_PLUGINS, every OpenCL device opens as one, in the conformance suite too."""
    gpucore_opencl.device.OpenclDevice = SmallGpu
