import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucore.cli.doctor import assignment
from support import broken_backend
from support.machines import Machine, write


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def report(machine, *arguments, **env):
    done = machine.cli("doctor", "--json", *arguments, **env)
    return done.returncode, json.loads(done.stdout)


def test_it_runs_a_kernel_on_every_device(device):
    done = subprocess.run([sys.executable, "-m", "gpucore", "doctor", "--device", device.id], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"ok {device.id} ({device.name}): a kernel gave the right result" in done.stdout.decode()


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [("GivesNan", "wrong result"), ("FallsBackToOtherMemory", "NOT_RESIDENT"), ("Hangs", "gave no answer in 3 s")],
)
def test_a_device_that_lists_but_does_not_work_gets_a_cause_and_a_fix(machine, flaw, reason):
    machine.install_plugin("broken", Path(broken_backend.__file__).read_text())
    timeout = "0.75" if flaw == "Hangs" else ""
    status, found = report(machine, "--device", "broken", FLAW=flaw, GPUCORE_PROBE_TIMEOUT=timeout)
    assert status == 107
    assert reason in found["devices"][0]["reason"]
    assert "GPUCORE_BACKEND=-broken:0" in found["devices"][0]["fix"]


def test_it_outlives_a_crashing_driver_and_a_broken_plugin(machine):
    machine.install_nvidia_driver()
    machine.install_plugin("acme", "raise ImportError('no libacme')")
    done = machine.cli("doctor", "--device", "cuda", FAKE_INIT="crash")
    assert done.returncode == 107
    assert "FAILED cuda: its driver crashed with SIGSEGV" in done.stdout
    assert "no libacme\n    fix: upgrade plugin_acme" in done.stdout


def test_it_finds_toolkits_wherever_they_are_and_says_how_each_fits(machine):
    root = machine.root
    machine.install_nvidia_driver("12.8", "89:RTX 4090;120:RTX 5060 Ti")
    machine.install_cupy(12)
    machine.install_toolkit("12.4")
    conda = machine.install_toolkit("13.0", root / "conda", folder="lib")
    spaced = machine.install_toolkit("12.8", root / "it's my $cuda")
    partial = machine.install_toolkit("12.9", root / "partial", without=["cublas"])
    ancient = machine.install_toolkit("11.8", root / "ancient")
    write(ancient / "bin/nvcc")
    windows = root / "Program Files/NVIDIA GPU Computing Toolkit/CUDA/v12.6"
    for name in ("nvrtc64_120_0", "nvrtc-builtins64_126", "cudart64_12", "cublas64_12"):
        write(windows / f"bin/{name}.dll")
    (root / "link").symlink_to(spaced)
    machine.env |= {"CONDA_PREFIX": str(conda), "CUDA_PATH": str(spaced), "CUDA_HOME": str(root / "link")}
    machine.env |= {"CUDA_PATH_V12_9": str(partial), "PROGRAMFILES": str(root / "Program Files")}
    machine.env["PATH"] += f":{ancient}/bin"

    facts = report(machine, "--device", "cuda:1")[1]["backends"]["cuda"]
    toolkits = {label.removeprefix("toolkit "): text for label, text in facts.items() if str(root) in label}
    needs_newer = "not for cuda:1, as compute capability 12.0 needs CUDA 12.8, and this is"
    assert toolkits == {
        f"{machine.packages}/nvidia": f"12.4 (wheels, in use): {needs_newer} 12.4",
        str(conda): "13.0 (conda): CUDA 13 needs driver 580, and this one stops at CUDA 12.8; CuPy needs CUDA 12",
        str(spaced): "12.8 (CUDA_PATH, best): fits",
        str(partial): "12.9 (CUDA_PATH_V12_9): lacks cublas",
        str(
            ancient
        ): f"11.8 (PATH): CUDA 11.8 is not supported, only 12 and 13; {needs_newer} 11.8; CuPy needs CUDA 12",
        str(windows): f"12.6 (standard folder): {needs_newer} 12.6",
    }
    assert facts["CuPy"] == "cupy-cuda12x 14.0.0"
    assert facts["NVRTC"].startswith("12.4 at ")

    script = machine.cli("doctor", "--env", "sh").stdout + 'echo "$CUDA_HOME|$LD_LIBRARY_PATH"'
    shell = subprocess.run(["sh", "-c", script], env={"LD_LIBRARY_PATH": "/before"}, capture_output=True, text=True)
    assert shell.stdout == f"{spaced}|{spaced}/lib64:/before\n"


def test_with_no_toolkit_that_fits_there_are_no_settings(machine):
    machine.install_nvidia_driver("11.8")
    machine.install_toolkit("13.0")
    done = machine.cli("doctor", "--env")
    assert (done.returncode, done.stdout) == (111, "")


def test_paths_stay_text_in_windows_shells():
    assert assignment("powershell", "CUDA_PATH", "C:\\Al's $x") == "$env:CUDA_PATH = 'C:\\Al''s $x'"
    assert assignment("powershell", "PATH", ["/a b"]) == f"$env:PATH = '/a b{os.pathsep}' + $env:PATH"
    assert assignment("cmd", "PATH", ["C:\\R&D 5%", "D:\\"]) == 'set "PATH=C:\\R&D 5%%;D:\\;%PATH%"'
