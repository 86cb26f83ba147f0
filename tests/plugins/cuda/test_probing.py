"""The CUDA backend against a stand-in driver: every mix of driver, wheels, toolkit and cards."""

import ctypes.util
import os
import sys
from importlib.util import find_spec

import pytest

from gpucore_cuda import driver
from support.machines import Machine

H100, ADA, BLACKWELL, PASCAL = "90:NVIDIA H100", "89:RTX 4090", "120:RTX 5060 Ti", "61:GTX 1080"
PICK = "import os; print(gpucore.pick().backend, gpucore.pick().backend, os.getpid())"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def equip(machine, cuda="13.0", cards=H100, cupy=(13,), nvrtc="13.0"):
    machine.install_nvidia_driver(cuda, cards)
    for major in cupy:
        machine.install_cupy(major)
    if nvrtc:
        machine.install_toolkit(nvrtc)
    elif ctypes.util.find_library("nvrtc"):
        pytest.skip("this machine's own NVRTC would be found")


@pytest.mark.parametrize(("cuda", "cupy", "nvrtc"), [("13.0", 13, "13.0"), ("13.0", 12, "12.8"), ("12.2", 12, "12.8")])
def test_a_stack_that_fits_is_usable(machine, cuda, cupy, nvrtc):
    equip(machine, cuda, H100, [cupy], nvrtc)
    first = next(iter(machine.verdicts().values()))
    assert (first["id"], first["usable"]) == ("cuda:0", True)
    assert first["info"]["runtime_version"] == nvrtc
    assert (first["info"]["level"], first["info"]["units"], first["info"]["memory"]) == ([9, 0], 48, 16 << 30)


@pytest.mark.parametrize(
    ("setup", "reason", "fix"),
    [
        ({"cupy": [], "nvrtc": "13.0"}, "CuPy is not installed", 'pip install -U "cupy-cuda13x'),
        ({"cupy": [], "cuda": "12.4", "nvrtc": "12.4"}, "CuPy is not installed", 'pip install -U "cupy-cuda12x'),
        ({"cuda": "11.8"}, "needs driver 525", "nvidia.com/drivers"),
        ({"cupy": [12]}, "cupy-cuda12x needs CUDA 12, but the NVRTC found is 13.0", "uninstall -y cupy-cuda12x &&"),
        ({"cupy": [12, 13]}, "installed together", "uninstall -y cupy-cuda12x cupy-cuda13x &&"),
        ({"nvrtc": None}, "NVRTC, the CUDA compiler library, is missing", "nvrtc]==13.*"),
        ({"cuda": "12.8"}, "CUDA 13 needs driver 580", 'install -U "cupy-cuda12x'),
        ({"cards": PASCAL}, "6.1 is too old for CUDA 13", 'install -U "cupy-cuda12x'),
        ({"cards": "35:Tesla K40"}, "3.5 is too old for CUDA 12", "GPUCORE_BACKEND=opencl"),
    ],
)
def test_a_stack_that_does_not_fit_is_found_when_picking(machine, setup, reason, fix):
    equip(machine, **setup)
    verdict = machine.verdicts()["cuda:0"]
    assert verdict["faulty"]
    assert reason in verdict["reason"]
    assert fix in verdict["fix"]


def test_two_generations_of_card_are_judged_apart(machine):
    equip(machine, "12.8", f"{ADA};{BLACKWELL}", [12], "12.4")
    verdicts = machine.verdicts()
    assert verdicts["cuda:0"]["usable"]
    assert verdicts["cuda:1"]["reason"] == "compute capability 12.0 needs CUDA 12.8, and this is 12.4"


def test_features_follow_the_card_and_a_higher_level_is_no_superset(machine):
    pytest.importorskip("pynvml")
    equip(machine, "13.0", f"{H100};{ADA};{BLACKWELL};75:GeForce GTX 1660;75:Tesla T4")
    verdicts = machine.verdicts()
    assert list(verdicts)[:5] == ["cuda:2", "cuda:0", "cuda:1", "cuda:3", "cuda:4"]

    def having(feature):
        return [index for index in range(5) if feature in verdicts[f"cuda:{index}"]["info"]["features"]]

    assert having("cuda.wgmma") == having("mig") == [0]
    assert having("cuda.dependent_launch") == [0, 2]
    assert having("bf16") == [0, 1, 2]
    assert having("tensor_cores") == [0, 1, 2, 4]
    assert verdicts["cuda:0"]["info"]["driver_version"] == "555.55 (up to CUDA 13.0)"


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hidden_cards_cost_no_driver_call_and_no_warning(machine, hidden):
    equip(machine)
    done = machine.python("print(gpucore.pick().backend, gpucore.explain())", CUDA_VISIBLE_DEVICES=hidden)
    assert done.stdout.startswith("cpu")
    assert "cuda: hidden by CUDA_VISIBLE_DEVICES" in done.stdout
    assert (done.stderr, machine.driver_loads()) == ("", set())


def test_hiding_cards_after_listing_them_takes_effect(machine):
    equip(machine)
    machine.python("""
        import os
        assert gpucore.is_available("cuda")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not gpucore.is_available("cuda")
    """)


def test_no_driver_is_said_in_those_words(machine):
    if driver._may_be_installed():
        pytest.skip("this machine has an NVIDIA driver")
    del machine.env["CUDA_VISIBLE_DEVICES"]
    assert machine.verdicts()["cuda"]["reason"].startswith("no NVIDIA driver")


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ("crash", "its driver crashed with SIGSEGV"),
        ("803", "library and kernel module differ"),
        ("999", "failed in cuInit with CUDA_ERROR_UNKNOWN (999)"),
    ],
)
def test_a_bad_driver_warns_once_and_stays_out_of_the_program(machine, behaviour, reason):
    equip(machine)
    done = machine.python(PICK, FAKE_INIT=behaviour, PYTHONWARNINGS="always")
    first, second, process = done.stdout.split()
    assert first == second == "cpu"
    assert done.stderr.count(reason) == 1
    assert machine.driver_loads() - {int(process)} == machine.driver_loads() != set()


def test_a_hung_driver_is_given_up_and_killed(machine):
    equip(machine)
    verdict = machine.verdicts(FAKE_INIT="hang", GPUCORE_PROBE_TIMEOUT="3")["cuda"]
    assert "gave no answer in 3 s" in verdict["reason"]
    for process in machine.driver_loads():
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_strict_picking_refuses_the_cpu_unless_it_is_named(machine):
    equip(machine, cupy=[])
    machine.python("""
        import pytest
        with pytest.raises(gpucore.DeviceNotFound, match="CuPy is not installed"):
            gpucore.pick(strict=True)
        assert gpucore.pick("cpu", strict=True).backend == "cpu"
    """)


def test_importing_cupy_while_the_child_probes_loads_no_driver(machine):
    if not find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    machine.install_nvidia_driver()
    machine.interpreter = sys.executable
    done = machine.python(
        f"{PICK}; import sys; assert 'cupy' in sys.modules", FAKE_INIT="crash", GPUCORE_BACKEND="-opencl"
    )
    assert int(done.stdout.split()[-1]) not in machine.driver_loads()


def test_cupy_imports_where_there_is_no_home(machine):
    if not find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    machine.interpreter = sys.executable
    program = "import os, gpucore_cuda.device; assert 'CUPY_CACHE_DIR' not in os.environ"
    machine.env.pop("CUPY_CACHE_DIR", None)
    assert machine.python(program, HOME="/proc/nobody").stderr == ""
