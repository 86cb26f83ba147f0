import attrs
import pytest

from gpucore import Feature, ops
from support.wild import WITH_EXAMPLES


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_every_implementation_matches_the_definition(device, name):
    report = ops.table[name].check(device)
    assert report
    assert not report.having("unsupported"), report


@pytest.mark.parametrize("name", ["linear", "linear_pair", "lookup"])
def test_cards_without_tensor_cores_multiply_weights_as_stored(cuda, name):
    older = type(cuda)(attrs.evolve(cuda.info, features=cuda.features - {Feature.TENSOR_CORES}))
    report = ops.table[name].check(older)
    assert report
    assert any(each.implementation.startswith("gpucore.ops.") for each in report.having("passed")), report
