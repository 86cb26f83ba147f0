"""A virtual environment in which a test installs plugins, wheels and drivers, and runs real processes."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import venv
from pathlib import Path

import pytest

import gpucore_mock

# What a test installs for itself, and so must not inherit.
_WITHHELD = ("cupy", "nvidia", "cuda_bindings")
_CLEARED = ("GPUCORE_BACKEND", "CUDA_", "CONDA_", "OCL_", "LD_LIBRARY_PATH", "PYTEST_")


@functools.cache
def _driver_library(nvrtc):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in drivers need Linux and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_name("drivers.c"), Path(folder, "driver.so")
        subprocess.run(["cc", "-shared", "-fPIC", f"-DNVRTC={nvrtc}", source, "-o", output], check=True)
        return output.read_bytes()


def write(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return path


class Machine:
    """It has this interpreter's packages but no CUDA, and no OpenCL unless asked."""

    def __init__(self, root, *, opencl=False):
        self.root = root
        venv.create(root / "venv", symlinks=True)
        self.interpreter = root / "venv/bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": root / "venv"}))
        withheld = _WITHHELD if opencl else (*_WITHHELD, "pyopencl", "pocl")
        for folder in map(Path, sys.path):
            for entry in folder.glob("*") if folder.name.endswith("-packages") else ():
                if not entry.name.startswith(withheld) and not (self.packages / entry.name).exists():
                    (self.packages / entry.name).symlink_to(entry)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_CLEARED)}
        self.env |= {"CUDA_VISIBLE_DEVICES": "", "FAKE_LOG": str(root / "loads"), "PATH": "/usr/bin:/bin"}

    def install(self, distribution, version="1.0", entry_points=""):
        folder = self.packages / f"{distribution.replace('-', '_')}-{version}.dist-info"
        write(folder / "METADATA", f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        write(folder / "entry_points.txt", entry_points)

    def install_plugin(self, name, source, package=None):
        package = package or f"plugin_{name}"
        write(self.packages / f"{package}.py", source)
        self.install(package, entry_points=f"[gpucore.backends]\n{name} = {package}\n")

    def install_mock(self, *specs):
        """For other processes, the mock must be installed, not merely importable."""
        if not list(self.packages.glob("gpucore_mock-*")):
            write(self.packages / "mock.pth", str(Path(gpucore_mock.__file__).parents[1]))
            self.install("gpucore-mock", entry_points="[gpucore.backends]\nmock = gpucore_mock\n")
        self.env["GPUCORE_MOCK_DEVICES"] = json.dumps(specs)

    def install_nvidia_driver(self, cuda="13.0", cards="90:NVIDIA H100"):
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            write(self.root / "driver" / name, _driver_library(0))
        major, minor = map(int, cuda.split("."))
        del self.env["CUDA_VISIBLE_DEVICES"]
        self.env |= {"LD_LIBRARY_PATH": str(self.root / "driver"), "FAKE_CARDS": cards}
        self.env["FAKE_CUDA"] = str(major * 1000 + minor * 10)

    def install_opencl_driver(self):
        library = write(self.root / "opencl/libfake.so", _driver_library(0))
        write(self.root / "opencl/fake.icd", f"{library}\n")
        self.env["OCL_ICD_VENDORS"] = str(self.root / "opencl")

    def install_cupy(self, major):
        pytest.importorskip("cuda.pathfinder")
        self.install(f"cupy-cuda{major}x", "14.0.0")
        if not list(self.packages.glob("cuda_bindings-*")):
            self.install("cuda-bindings", f"{major}.0.0")

    def install_toolkit(self, version, root=None, *, folder="lib64", without=()):
        """In `root`, or as wheels. Returns the root."""
        major, minor = version.split(".")
        if root is None:
            root, folder = self.packages / "nvidia" / ("cu13" if major == "13" else "cuda_nvrtc"), "lib"
        for name in {"nvrtc", "cudart", "cublas"} - {*without}:
            write(root / folder / f"lib{name}.so.{major}", _driver_library(int(major + minor)))
        write(root / folder / f"libnvrtc-builtins.so.{version}")
        return root

    def driver_loads(self):
        """The ids of the processes that loaded a stand-in library."""
        log = self.root / "loads"
        return set(map(int, log.read_text().split())) if log.exists() else set()

    def run(self, *arguments, **env):
        command = [self.interpreter, *arguments]
        return subprocess.run(command, env=self.env | env, cwd=self.root, capture_output=True, text=True, timeout=120)

    def python(self, source, **env):
        """Runs `source` with gpucore imported, expects success, and returns the finished process."""
        script = write(self.root / "program.py", f"import gpucore\n{textwrap.dedent(source)}")
        done = self.run(script, **env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def cli(self, *arguments, **env):
        return self.run("-m", "gpucore", *arguments, **env)

    def verdicts(self, **env):
        done = self.cli("devices", "--json", **env)
        assert done.returncode == 0, done.stderr
        return {verdict["id"]: verdict for verdict in json.loads(done.stdout)}

    def conformance(self, backend, *options, **env):
        """Runs the plugin authors' suite, without the start-up time of unrelated pytest plugins."""
        lean = ("-p", "gpucore.testing.plugin", "-p", "no:cacheprovider", "-q")
        suite = ("--pyargs", "gpucore.testing", "--backend", backend)
        return self.run("-m", "pytest", *lean, *suite, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **env)
