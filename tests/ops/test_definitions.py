import pytest

from gpucore import ops

BUILT_IN = [name for name, op in ops.table.items() if op.definition.__module__.startswith("gpucore.")]


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("prepare", "sketch_rows")])
def test_every_implementation_matches_the_definition(device, name):
    report = ops.table[name].check(device)
    assert report
    assert not report.having("unsupported"), report
