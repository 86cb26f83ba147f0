"""The portable kernels, under a simulator that finds races, overruns and divergent barriers."""

import shutil

import pytest

from support.oclgrind import complaints
from support.wild import WITH_EXAMPLES

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")

# Their other examples take the same paths, and minutes here.
LAST = {"attention": -8, "linear": -4, "sample": -1, "mix_experts": -2, "moe": -1, "route": -2}


def test_it_sees_a_race_and_an_overrun(tmp_path):
    source = "KERNEL void k(GLOBAL int* x) { x[0] = threadIdx.x; x[1000] = 1; }"
    found = complaints(
        f"gpucore.Kernel({source!r})(device.zeros(1, 'int32'), threads=2); device.synchronize()", tmp_path
    )
    assert "data race" in found
    assert "Invalid write" in found


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_ops_kernels_are_clean(name, tmp_path):
    examples = f"list(op.examples(numpy.random.default_rng(0)))[{LAST.get(name, 0)}:]"
    code = (
        f"import numpy; op = gpucore.ops.table[{name!r}]; report = op.check(device, {examples}); assert report, report"
    )
    assert not complaints(code, tmp_path)


def test_extreme_values_are_never_followed_out_of_a_tensor(tmp_path):
    """Tokens that claim one slot of a cache do race, so only addresses are checked."""
    names = ["attention", "embedding_sum", "encoder_attention", "lookup", "merge_topk", "pool", "rescore", "sample"]
    code = f"from support.wild import run_on_extremes\nfor name in {names}: run_on_extremes(device, name, 2)"
    assert not complaints(code, tmp_path, races=False)


def test_the_product_for_processors_is_clean(tmp_path):
    assert not complaints("report = gpucore.ops.matmul.check(device); assert report, report", tmp_path, "cpu")
