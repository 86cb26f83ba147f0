"""gpucore's own portable kernels, through the CPU's compiler."""

import attrs
import pytest

import gpucore
from gpucore import Feature, ops
from gpucore_cpu.device import CpuDevice
from support.wild import WITH_EXAMPLES


@pytest.fixture(scope="module")
def bare():
    """The CPU with nothing but kernels: no tuned op or layout knows its name, and no definition can see its memory."""
    info = gpucore.pick("cpu").info
    return CpuDevice(attrs.evolve(info, backend="bare", features={Feature.KERNELS, Feature.FP64}))


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_kernels_match_their_definition(bare, name):
    report = ops.table[name].check(bare)
    assert report, str(report)
