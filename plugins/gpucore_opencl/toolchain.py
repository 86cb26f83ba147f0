"""An OpenCL driver's own compiler."""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import pyopencl as cl

from gpucore import CompileFailed
from gpucore.plugin import Toolchain, postponing_forks

LIMIT = "_threads_at_most_"  # between a kernel's name and a count, in the name of an empty kernel beside it


def _thread_stack() -> int | None:
    """The bytes of stack that glibc gives a new thread."""
    if sys.platform != "linux":
        return None
    with postponing_forks():
        import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return 2 << 20 if soft == resource.RLIM_INFINITY else soft


class OpenclCompiler(Toolchain):
    language = "opencl"

    def __init__(self, context: Any, device: Any) -> None:
        self.context, self.device = context, device
        self.target = device.name.strip()
        self.version = f"{device.platform.version} {device.version} {device.driver_version}"
        self._method = os.environ.get("POCL_WORK_GROUP_METHOD", "") if "PoCL" in self.version else ""
        self._stack = _thread_stack() if "PoCL" in self.version and device.type & cl.device_type.CPU else None
        mending = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self.version += f" {self._method} {self._stack} {hashlib.sha256(mending).hexdigest()}"
        self.max_threads, self.max_shared = device.max_work_group_size, device.local_mem_size
        if device.platform.name == "NVIDIA CUDA":
            # It has no subgroups, but takes inline PTX, which gives shuffles and dp4a.
            level = device.compute_capability_major_nv * 100 + device.compute_capability_minor_nv * 10
            self.prelude = f"#define WARP 32\n#define HAS_PTX {level}"

    def mend(self, module: Any) -> Any:
        if self._stack:
            with postponing_forks():
                from gpucore_opencl.stack import note_limits
            module = note_limits(module, self._stack, self.max_threads)
        if self._method != "cbs":
            return module
        with postponing_forks():
            from gpucore_opencl.pocl import hide_private_addresses
        return hide_private_addresses(module)

    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        program = self._build(cl._cl._Program(self.context, source), options)
        return bytes(program.get_info(cl.program_info.BINARIES)[0])

    def load(self, binary: bytes) -> Any:
        return self._build(cl._cl._Program(self.context, [self.device], [binary]), ())

    def _build(self, program: Any, options: tuple[str, ...]) -> Any:
        # The bare program, since `cl.Program` adds a second cache, with lock files, and warns of any compiler output.
        try:
            program._build(options=" ".join(["-cl-std=CL1.2", "-w", *options]).encode(), devices=[self.device])
        except cl.Error as error:
            log = program.get_build_info(self.device, cl.program_build_info.LOG)
            raise CompileFailed(log.strip() or str(error)) from None
        return program
