"""RTX 50 cards turn some instructions into calls to the driver, which are slow and take gigabytes."""

from pathlib import Path

import pytest

import gpucore
import gpucore_cuda
from gpucore import dtypes
from gpucore.compiler import ahead, native
from gpucore_cuda.llm.layout import format_constants
from gpucore_cuda.toolchain import Nvrtc

FOLDER = Path(gpucore_cuda.__file__).parent

# The ring alone, which is the same code whatever weight types a model specialises its users for.
RING = """
// targets: sm_90+
#include "ring.cuh"
KERNEL void stream(const uint8_t* from, uint8_t* to, int count) {
    extern __shared__ uint8_t slots[];
    Ring<ONCE> ring{from, count, 512, slots + 128, 2, shared_address(slots)};
    ring.open(), ring.fill();
    for (int i = 0; i < count; i++) to[i] = *ring.front(), ring.pop();
}
"""


def build(target, streamed):
    kernel = gpucore.Kernel(RING, include_dirs=[FOLDER / "llm"], constants={"COPY": "TMA", "ONCE": streamed})
    return kernel.program.build(Nvrtc(target))


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_120", "sm_121"])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_ring_makes_no_system_call(target, streamed):
    assert b"__cuda_syscall" not in build(target, streamed)


def test_nor_does_ptx_that_a_driver_may_finish_for_such_a_card():
    assert b"cp.async.bulk.shared::cta" in build("compute_90", True)


def test_types_with_codebooks_compile_for_the_oldest_card():
    """No `variants` line can name them, since their entries come from Python."""
    formats = format_constants(FORMAT0=dtypes.iq1_m, FORMAT1=dtypes.iq2_xs, FORMAT2=dtypes.iq3_s)
    constants = formats | {"COPY": "TMA", "TOKENS": 1, "CLUSTER": 1, "NORM_ADD": 0}
    built = gpucore.Kernel.from_file(FOLDER / "llm/matvec.cu", constants=constants).program.build(Nvrtc("sm_75"))
    assert b"ALL_ENTRIES" in built


def test_any_other_bulk_copy_to_a_cluster_is_for_hopper_alone():
    for path in FOLDER.rglob("*.cu*"):
        text = path.read_text()
        if path.name != "ring.cuh" and "shared::cluster" in text:
            assert "// targets: sm_90\n" in text or "#ifndef __CUDA_ARCH_FEAT_SM90_ALL" in text, path


def test_a_launch_can_read_the_parameters_of_every_variant():
    """Compiling ahead of time does not read them."""
    for path in FOLDER.rglob("*.cu"):
        for program in ahead.programs_in(path, {}):
            for name in native.kernel_names(program.source.text):
                assert program.parameters(name), (path, name)
