import pytest

from gpucore_cpu.native import usable_forms, use_form


@pytest.fixture(params=usable_forms(), ids=lambda form: form.name)
def form(request):
    """Runs a test in each instruction set that this CPU has."""
    with use_form(request.param):
        yield request.param
