"""Lists the devices of every OpenCL platform."""

import contextlib
import functools
import os
import re
import shutil
import sys
from importlib.util import find_spec
from typing import Any

from gpucore.plugin import Backend, Device, DeviceInfo, Feature, Unavailable, writable_cache

_EXTENSIONS = {"cl_khr_fp16": Feature.FP16, "cl_khr_fp64": Feature.FP64}
# Without one, PoCL hides its devices and PyOpenCL loads no kernel.
_with_a_cache = functools.partial(writable_cache, "XDG_CACHE_HOME", "~/.cache")
_GET_A_DRIVER = "install your GPU's OpenCL driver, or one for the CPU: pip install 'pyopencl[pocl]'"


class OpenclBackend(Backend):
    name, priority, api_version = "opencl", 40, 1
    isolated = True
    environment = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "CUDA_VISIBLE_DEVICES", "POCL_DEVICES")

    def precheck(self) -> None:
        if not find_spec("pyopencl"):
            raise Unavailable("PyOpenCL is not installed", "pip install pyopencl")

    def preload(self) -> None:
        import pyopencl  # noqa: F401

    def probe(self) -> list[DeviceInfo]:
        with _with_a_cache():
            return self._list()

    def _list(self) -> list[DeviceInfo]:
        if not (platforms := _listed(_pyopencl().get_platforms)):
            raise Unavailable("no OpenCL platform", _GET_A_DRIVER)
        infos: list[DeviceInfo] = []
        seen = set()
        for p, platform in enumerate(platforms):
            for d, device in enumerate(_listed(platform.get_devices)):
                # A driver that is registered twice shows up as two platforms with the same devices.
                if (identity := (platform.name, platform.version, d, device.name)) not in seen:
                    seen.add(identity)
                    infos.append(self._describe(device, len(infos), (p, d)))
        if not infos:
            raise Unavailable("no OpenCL platform has a device", _GET_A_DRIVER)
        return infos

    def open(self, info: DeviceInfo) -> Device:
        from gpucore_opencl.device import OpenclDevice

        if re.search(r"PoCL ([5-9]|\d\d)", info.runtime_version):
            # Its default method gives wrong results, silently, for some right uses of barriers.
            os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
        platform, device = info.address
        with _with_a_cache():
            import pyopencl.invoker  # noqa: F401  (it settles on its cache as it loads)

            return OpenclDevice(info, _pyopencl().get_platforms()[platform].get_devices()[device])

    def diagnose(self) -> dict[str, str]:
        cl = _pyopencl()
        platforms = {platform.name: platform.version for platform in _listed(cl.get_platforms)}
        return {"PyOpenCL": cl.VERSION_TEXT, **platforms}

    def _describe(self, device: Any, index: int, address: tuple[int, int]) -> DeviceInfo:
        on_cpu = device.type & _pyopencl().device_type.CPU
        major, minor = map(int, re.findall(r"\d+", device.version)[:2])
        extras = (_EXTENSIONS[name] for name in device.extensions.split() if name in _EXTENSIONS)
        problem, fix = _problem(device, (major, minor))
        return DeviceInfo(
            backend=self.name,
            index=index,
            name=device.name.strip(),
            kind="cpu" if on_cpu else "integrated" if device.host_unified_memory else "discrete",
            level=(major, minor),
            memory=device.global_mem_size,
            features={Feature.KERNELS, Feature.STREAMS, *extras},
            driver_version=device.driver_version,
            runtime_version=" ".join(device.platform.version.split()[:4]),
            units=device.max_compute_units,
            max_allocation=device.max_mem_alloc_size,
            address=address,
            problem=problem,
            fix=fix,
        )


def _pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise Unavailable(f"PyOpenCL does not import: {error}", "pip install --force-reinstall pyopencl") from error
    return pyopencl


def _listed(query: Any) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return list(query())
    except _pyopencl().Error:
        return []


def _problem(device: Any, level: tuple[int, int]) -> tuple[str, str]:
    if level < (1, 2):
        return "its driver has OpenCL {}.{}, and the kernels need 1.2".format(*level), "update the driver"
    if not device.available or not device.compiler_available:
        return "its driver cannot compile and run kernels on it", "update the driver"
    pocl_on_cpu = "PoCL" in device.platform.version and device.type & _pyopencl().device_type.CPU
    if pocl_on_cpu and sys.platform == "linux" and not shutil.which("ld"):
        return "PoCL links kernels with `ld`, which is not installed", "apt install binutils"
    if pocl_on_cpu and _older_than_cpu(device):
        return "this PoCL is too old to know this processor", "get a newer one: conda install -c conda-forge pocl"
    return "", ""


def _older_than_cpu(device: Any) -> bool:
    """PoCL before 6 compiles nothing on a CPU that its LLVM cannot name, as with PyPI's build on Zen 5."""
    if not re.search(r"PoCL [0-5]\.", device.platform.version):
        return False
    cl = _pyopencl()
    program = cl._cl._Program(cl.Context([device]), "")
    with contextlib.suppress(cl.Error):
        program._build(options=b"", devices=[device])
    return "unknown target CPU" in program.get_build_info(device, cl.program_build_info.LOG)
