import numpy as np
import pytest

import gpucore
from gpucore_cpu.native import usable_forms, use_form


@pytest.fixture(params=[each for each in usable_forms() if "vnni" not in each.name], ids=lambda form: form.name)
def form(request):
    """Kernels make no use of VNNI."""
    with use_form(request.param):
        yield request.param


@pytest.fixture
def run():
    """Launches source on the CPU, and gives the arrays among its arguments as the kernel left them."""

    def launch(source, *arguments, checked=False, constants=None, **geometry):
        cpu = gpucore.pick("cpu")
        given = [cpu.asarray(each) if isinstance(each, np.ndarray) else each for each in arguments]
        gpucore.Kernel(source, checked=checked, constants=constants)(*given, device=cpu, **geometry)
        arrays = [each.numpy() for each in given if isinstance(each, gpucore.Tensor)]
        return arrays[0] if len(arrays) == 1 else arrays

    return launch
