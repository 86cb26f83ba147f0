"""The instructions of Arm's inner loops. An emulator shows that they are right, but not that they are good."""

import re

import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.core.quants import CODEBOOKS, QUANTIZED
from support.arm_assembly import compiling_for, loops

# Moves of single lanes, arithmetic on single floats, and calls.
SCALAR = re.compile(r"[su]mov |mov v\d+\.\w\[|[ls][dt]1 .*}\[|fmov [wx]|f(madd|mul|add) s|blr? ")
STACK = re.compile(r"\w+ [qd]\d+.*\[(sp|x29)")


@pytest.fixture
def cpu():
    return gpucore.pick("cpu")


def count(block, name):
    return sum(line.split()[0] == name for line in block)


def assert_tight(listing, most, spills=0, scalars=0, **wanted):
    """Some loop has just so many of these instructions, among at most `most`, and all but `scalars` are vector code."""
    found = [loop for loop in loops(listing) if all(count(loop, n) == wanted[n] for n in wanted)]
    assert found, listing
    for loop in found:
        shown = "\n".join(loop)
        assert len(loop) <= most, shown
        assert sum(bool(SCALAR.match(line)) for line in loop) <= scalars, shown
        assert sum(bool(STACK.match(line)) for line in loop) <= spills, shown


def product(cpu, form, dtype, tokens):
    with compiling_for(form) as listings:
        ops.linear(cpu.zeros((tokens, 256)), (ops.prepare(cpu.zeros((16, 256), dtype)),))
    return listings[-1]


@pytest.mark.parametrize(
    ("dtype", "tokens", "wanted"),
    [
        (dtypes.q4_k, 1, {"sdot": 16, "most": 120}),
        (dtypes.q4_k, 4, {"sdot": 64, "most": 250, "spills": 20}),
        (dtypes.q8_0, 4, {"sdot": 64, "most": 185, "spills": 4}),
        (dtypes.iq4_nl, 1, {"sdot": 16, "tbl": 16, "most": 125}),
        (dtypes.iq2_xs, 1, {"sdot": 16, "most": 400, "spills": 4, "scalars": 32}),  # the codebook's entries
        (dtypes.float16, 6, {"fmla": 24, "most": 52}),
    ],
    ids=str,
)
def test_products(cpu, dtype, tokens, wanted):
    assert_tight(product(cpu, "neon-dotprod", dtype, tokens), **wanted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_every_quantised_type_uses_dot_products(cpu, dtype):
    entries = 8 * 32 // CODEBOOKS[dtype].width if dtype in CODEBOOKS else 0  # of a block, each loaded into its lane
    assert_tight(product(cpu, "neon-dotprod", dtype, 1), sdot=16, most=175 + 7 * entries, spills=8, scalars=entries)


def test_products_on_a_core_with_no_dot_products(cpu):
    listing = product(cpu, "neon", dtypes.q4_0, 1)
    assert "sdot" not in listing
    assert_tight(listing, sadalp=4, most=125)


def attention(cpu, tokens, starts, dtype="float16"):
    pages = cpu.zeros((2, 1, 1, ops.PAGE, 128), dtype)
    cache = ops.KVCache(pages[0], pages[1], cpu.zeros((1, 1, ops.PAGE, 2)) if dtype == "int8" else None)
    batch = ops.Batch(cpu.zeros(tokens, "int32"), cpu.zeros((1, 1), "int32"), starts)
    with compiling_for("neon-dotprod") as listings:
        ops.attention(cpu.zeros((tokens, 6 * 128)), cache, batch, None, scale=1.0)
    return "\n".join(listings[1:])  # after the step that places keys in the cache


def test_prefill_attention(cpu):
    assert_tight(attention(cpu, 8, cpu.zeros(2, "int32")), fmla=16, most=30)


def test_decode_attention(cpu):
    listing = attention(cpu, 1, None)
    assert_tight(listing, fmla=128, most=400, spills=64)  # four keys' scores; a head's query waits on the stack
    assert_tight(listing, fmla=16, most=52)  # half of a value


def test_decode_attention_over_an_int8_cache(cpu):
    listing = attention(cpu, 1, None, "int8")
    assert_tight(listing, fmla=128, most=520, spills=64)
    assert_tight(listing, fmla=16, most=80, spills=4)


@pytest.mark.parametrize(("planes", "queries", "most"), [(3, 1, 95), (4, 4, 140)])
def test_the_scan_of_a_search(cpu, planes, queries, most):
    parts = cpu.zeros((2, 16)), cpu.zeros((256, 1, planes, 16), "uint32"), cpu.zeros((256, 2, 16), "uint32")
    with compiling_for("neon-dotprod") as listings:
        ops.scan_sketch(cpu.zeros((queries, 16)), ops.Sketch(cpu.zeros((4096, 16)), "dot", "blocks", parts), 256)
    assert_tight(listings[-1], sdot=16 * queries, most=most)


def kernel(cpu, source):
    x = cpu.zeros(256)
    with compiling_for("neon") as listings:
        gpucore.Kernel(source)(x, x, np.int32(1), threads=256, device=cpu)
    return listings[-1]


def test_a_kernel_runs_its_threads_in_lanes(cpu):
    source = """__global__ void columns(float* sums, const float* x, int n) {
        float sum = 0;
        for (int row = 0; row < n; row++) sum += x[row] * x[row * 256 + threadIdx.x];
        sums[threadIdx.x] = sum;
    }"""
    assert_tight(kernel(cpu, source), fmla=4, most=18)  # two rows at a time


def test_a_kernel_reads_data_only_after_the_flag_that_it_waits_for(cpu):
    source = """__global__ void wait(volatile float* flag, float* data, int n) {
        while (*flag == 0) {}
        data[1] = data[0];
    }"""
    assert any(count(loop, "dmb") for loop in loops(kernel(cpu, source)))
