"""Which launches overlap (PDL), on a simulated H100 that notes its launches and runs none."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("cupy")

import gpucore_cuda.llm
from gpucore import Kernel, dtypes, ops
from gpucore.compiler.program import Program
from gpucore.core.queues import on_queue
from gpucore.llm import LLM
from gpucore.ops import PAGE, Batch, KVCache, Rope
from gpucore.plugin import DeviceInfo, Launcher
from gpucore_cuda.overlap import OverlappingLauncher
from gpucore_mock import SimulatedDevice
from support.gguf_models import write_random

FEATURES = ["kernels", "streams", "graphs", "tensor_cores", "async_copy", "cuda.bulk_copy", "cuda.dependent_launch"]


class Noting(Launcher):
    max_threads, max_shared = 1024, 227 * 1024

    def __init__(self, card, name, overlaps):
        self.card, self.note = card, (name, overlaps)

    def launch(self, geometry, arguments, leases):
        self.card.launches.append(self.note)


class Card(SimulatedDevice):
    max_shared, toolchain = Noting.max_shared, SimpleNamespace()

    def __init__(self):
        about = {"backend": "cuda", "name": "H100", "kind": "discrete", "level": (9, 0), "units": 132}
        super().__init__(DeviceInfo(**about, memory=1 << 30, features=FEATURES))
        self.launches, self.graphs = [], []

    def raw_read(self, handle, offset, out):
        out[:] = 0  # so the sampler, which never ran, gives token 0

    raw_read_later = raw_read

    def raw_load(self, binary, entry):
        if not entry.overlap:
            return Noting(self, entry.name, False)
        return OverlappingLauncher(self, entry, Noting(self, entry.name, True), Noting(self, entry.name, False))

    def raw_capture(self, steps):
        start = len(self.launches)
        with on_queue(self, self.raw_queue()):
            for step in steps:
                step()
        self.graphs.append(self.launches[start:])
        del self.launches[start:]
        return lambda: None

    def overlaps(self, kernel="attend_decode", launches=None):
        return [overlaps for name, overlaps in launches or self.launches if name == kernel]


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(Program, "binary", lambda *_: b"")
    monkeypatch.setattr(Program, "symbol", lambda _, name, *rest: name)
    return Card()


def new_cache(card):
    return KVCache(*(card.empty((2, 1, PAGE, 64), dtypes.float16) for _ in range(2)))


def new_batch(card):
    return Batch(card.zeros(1, np.int32), card.zeros((1, 2), np.int32))


@pytest.fixture
def attend(card):
    qkv, rope, usual = card.empty((1, 3 * 64)), Rope(card.empty(32)), new_batch(card)
    return lambda cache, batch=usual: ops.attention(qkv, cache, batch, rope, scale=1.0)


def test_attention_waits_for_a_write_to_its_cache_however_far_back(card, attend):
    first, second = new_cache(card), new_cache(card)
    for cache in first, second, first, first, second:
        attend(cache)
    assert card.overlaps() == [True, True, False, False, True]  # a full wait ends all that was ahead of it


def test_of_the_layers_that_only_read_a_cache_just_the_first_waits(card, attend):
    cache, batch, queries = new_cache(card), new_batch(card), card.empty((1, 64))
    attend(cache)
    for _ in range(2):
        ops.attention(queries, cache, batch, None, scale=1.0, extras=ops.AttentionExtras(parts="q"))
    assert card.overlaps() == [True, False, True]


@pytest.mark.parametrize(("tokens", "overlaps"), [(4, [True, False]), (9, [False])], ids=["draft", "prompt"])
def test_a_decode_step_waits_for_a_prefill_into_its_cache(card, attend, tokens, overlaps):
    cache, batch = new_cache(card), Batch(*(card.zeros(shape, np.int32) for shape in (tokens, (1, 2), 2)))
    ops.attention(card.empty((tokens, 3 * 64)), cache, batch, None, scale=1.0)
    attend(cache)
    assert card.overlaps() == overlaps


def test_other_tables_for_the_same_positions_wait(card, attend):
    cache, batch = new_cache(card), new_batch(card)
    attend(cache, batch)
    attend(cache, Batch(batch.positions, card.zeros((1, 2), np.int32)))
    assert card.overlaps() == [True, False]


@pytest.mark.parametrize(("qualifier", "overlaps"), [("", False), ("const", True)])
@pytest.mark.parametrize("field", ["positions", "tables"])
def test_a_users_kernel_declares_its_writes_too(card, attend, field, qualifier, overlaps):
    batch = new_batch(card)
    source = f"KERNEL void touch(GLOBAL {qualifier} int* p) {{ release_next_kernel(); await_previous_kernel(); }}"
    Kernel(source, overlap=True)(getattr(batch, field), threads=1)
    attend(new_cache(card), batch)
    assert card.overlaps() == [overlaps]


def test_a_product_waits_for_weights_that_another_has_just_made(card):
    x = card.empty((32, 32), dtypes.float16)
    made = ops.linear(x, (ops.prepare(x, dtypes.float16),))
    ops.linear(x, (ops.Weight(ops.PLAIN, made.dtype, made.shape, (made,)),))
    assert card.overlaps("few_rows") == [True, False]


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (40, 8)])
def test_experts_read_their_routing_early_with_no_full_wait(card, tokens, launches):
    def weight(rows, inputs):
        return ops.prepare(card.empty((4 * rows, inputs), dtypes.q8_0))

    x, norm = card.empty((tokens, 64)), ops.Norm(card.empty(64))
    experts = ops.Experts(weight(32, 64), weight(32, 64), weight(64, 32), 4, norm=norm)
    router = ops.Router(card.empty((4, 64)), 2, norm)
    with card.record():
        for _ in range(2):
            ops.moe(x, router, experts, out=x)
    assert [overlaps for _, overlaps in card.graphs[0]] == [True] * 2 * launches


def test_what_was_awaited_is_unsafe_again_once_it_is_written(card, attend):
    batch = new_batch(card)
    write = Kernel("KERNEL void write(GLOBAL int* p) { release_next_kernel(); await_previous_kernel(); }", overlap=True)
    source = """// targets: sm_75+
#include "warp.cuh"
KERNEL void settle(AWAITED const int* p) { await_previous_kernel(); release_next_kernel(); }"""
    settle = Kernel(source, include_dirs=gpucore_cuda.llm.__path__, overlap=True)
    for kernels in (write, settle), (settle, write):
        for kernel in kernels:
            kernel(batch.positions, threads=1)
        attend(new_cache(card), batch)
    assert card.overlaps() == [True, False]


def test_memory_shared_with_another_library_always_waits(card, attend):
    cache = new_cache(card)
    cache.keys.buffer.hold().block.exported = True
    attend(cache)
    assert card.overlaps() == [False]


def test_a_graph_has_its_own_waits(card, attend):
    cache = new_cache(card)
    attend(cache)
    with card.record() as step:
        attend(cache)
    with card.record():
        step.replay()
        step.replay()
    attend(cache)
    assert [card.overlaps(launches=graph) for graph in card.graphs] == [[True], [True, False]]
    assert card.overlaps() == [True, False]


def test_a_wait_on_one_card_settles_nothing_on_another(card, attend):
    other, cache = Card(), new_cache(card)
    other.default_queue = card.default_queue  # as CuPy's null stream is
    attend(cache)
    arguments = other.empty((1, 3 * 64)), new_cache(other), new_batch(other), Rope(other.empty(32))
    for _ in range(2):
        ops.attention(*arguments, scale=1.0)
    attend(cache)
    assert card.overlaps() == other.overlaps() == [True, False]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_recorded_decode_step_is_five_launches_a_layer_that_all_overlap(card, family, tmp_path):
    with LLM.load(write_random(tmp_path / "model.gguf", family, "Q8_0"), card) as llm:
        list(llm.generate([5, 6, 7], max_tokens=5, ignore_eos=True))
    assert card.graphs
    for graph in card.graphs:
        layers = len(card.overlaps(launches=graph))
        assert all(overlaps for _, overlaps in graph)
        assert layers and len(graph) == 5 * layers + 3 + (family == "gemma3")  # the last branch has no product to join
