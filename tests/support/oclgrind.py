"""Runs code on Oclgrind, a simulator of an OpenCL device."""

import os
import subprocess
import sys
from pathlib import Path

# As a GPU by default, so that ops take the geometry they would on one.
PRELUDE = """
import gpucore, pyopencl
from gpucore_opencl.device import OpenclDevice
native = pyopencl.get_platforms()[0].get_devices()[0]
assert "Oclgrind" in native.name
info = gpucore.DeviceInfo(
    backend="opencl", name=native.name, kind="KIND", memory=1 << 30, features=["kernels", "fp64"], units=2
)
device = OpenclDevice(info, native)
"""


def complaints(code, tmp_path, kind="integrated", races=True, options=()):
    """Oclgrind exits with 0 whatever it finds, so its log is the verdict."""
    log, code = tmp_path / "log", PRELUDE.replace("KIND", kind) + code
    checks = ["--data-races", "--uniform-writes"] if races else []
    command = [
        "oclgrind",
        *checks,
        *options,
        "--log",
        log,
        sys.executable,
        "-P",
        "-Wignore::RuntimeWarning",
        "-c",
        code,
    ]
    settings = {"PYOPENCL_NO_CACHE": "1", "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    return log.read_text() + done.stderr
