"""Random programs give the same bits on every device, and the same as through g++.

`Program(seed).source` is the text of one that fails. The CPU and OpenCL share gpucore's front end, so it is g++, and
CUDA, which check that.
"""

import shutil

import pytest

import gpucore
from gpucore_cpu.native import usable_forms, use_form
from support.programs.host import run_on_host
from support.programs.program import Program

MANY = [pytest.param(range(first, first + 20), marks=pytest.mark.slow) for first in range(100, 400, 20)]


def seeds(*quick):
    """One test for each of `quick`, and a slow one for each twenty of many more."""
    return pytest.mark.parametrize("seeds", [*([seed] for seed in quick), *MANY], ids=lambda each: str(each[0]))


def cpu():
    return gpucore.pick("cpu")


@seeds(0, 1, 2, 3)
def test_a_device_agrees_with_the_cpu(driver_device, seeds):
    for program in map(Program, seeds):
        assert program.run(driver_device) == program.run(cpu()), program.seed


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(1000, 1100))
def test_gpus_agree_with_the_cpu(seed):
    program = Program(seed, statements=20)
    expected = program.run(cpu())
    gpus = [info.id for info in gpucore.devices() if info.kind != "cpu"]
    assert gpus
    assert [gpu for gpu in gpus if program.run(gpucore.pick(gpu)) != expected] == []


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@seeds(4, 5, 6, 7)
def test_the_cpu_agrees_with_a_cpp_compiler(seeds, tmp_path):
    forms = usable_forms()
    for program in map(Program, seeds):
        with use_form(forms[program.seed % len(forms)]):
            assert program.run(cpu()) == run_on_host(program, tmp_path), program.seed


@seeds(2)
def test_checked_mode_changes_nothing(kernel_device, seeds):
    for program in map(Program, seeds):
        assert program.run(kernel_device, checked=True) == program.run(kernel_device), program.seed
