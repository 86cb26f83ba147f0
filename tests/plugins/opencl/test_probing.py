"""The OpenCL backend on machines whose drivers are missing, doubled or broken."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.machines import Machine, write

pytestmark = pytest.mark.skipif(not find_spec("pyopencl"), reason="PyOpenCL is not installed")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, opencl=True)


@pytest.fixture
def pocl():
    libraries = list(Path(find_spec("pyopencl").origin).parent.glob(".libs/libpocl*.so"))
    return libraries[0] if libraries else pytest.skip("PoCL's wheel is not installed")


@pytest.mark.parametrize(("behaviour", "reason"), [("crash", "crashed with SIGSEGV"), ("hang", "no answer in 3 s")])
def test_a_driver_that_dies_when_listed_costs_only_its_backend(machine, behaviour, reason):
    machine.install_opencl_driver()
    program = "print(gpucore.pick().asarray([1, 2]).numpy(), gpucore.explain())"
    done = machine.python(program, FAKE_INIT=behaviour, GPUCORE_PROBE_TIMEOUT="3" if behaviour == "hang" else "")
    assert done.stdout.startswith("[1 2] cpu:0")
    assert reason in done.stdout
    assert "GPUCORE_BACKEND=-opencl" in done.stdout


def test_no_platform_is_said_in_those_words(machine):
    installed = (machine.packages / "pyopencl").resolve()
    (machine.packages / "pyopencl").unlink()
    shutil.copytree(
        installed, machine.packages / "pyopencl", ignore=shutil.ignore_patterns("*pocl*", "*.icd", "__pycache__")
    )
    machine.install_opencl_driver()
    verdict = machine.verdicts()["opencl"]
    assert (verdict["reason"], verdict["faulty"]) == ("no OpenCL platform", False)


def test_without_pyopencl_the_fix_is_to_install_it(tmp_path):
    assert Machine(tmp_path).verdicts()["opencl"]["fix"] == "pip install pyopencl"


def test_a_driver_registered_twice_is_listed_once(machine, pocl):
    for name in ("one.icd", "two.icd"):
        write(machine.root / "vendors" / name, f"{pocl}\n")
    machine.env["OCL_ICD_VENDORS"] = str(machine.root / "vendors")
    program = "import pyopencl as cl; print(*(d.name for p in cl.get_platforms() for d in p.get_devices()), sep='\\n')"
    by_driver = machine.python(program).stdout.splitlines()
    ours = [verdict["info"]["name"] for name, verdict in machine.verdicts().items() if name.startswith("opencl")]
    assert len(by_driver) > len(ours)
    assert sorted(ours) == sorted(set(by_driver))


def test_pocl_without_a_linker_is_found_before_it_aborts(machine, pocl):
    verdicts = machine.verdicts(PATH=str(machine.root)).values()
    assert any("`ld`" in verdict["reason"] and "binutils" in verdict["fix"] for verdict in verdicts)
