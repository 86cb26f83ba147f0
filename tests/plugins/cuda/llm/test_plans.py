"""Launches fit every kind of card. These need none."""

import pytest

from gpucore import dtypes
from gpucore.core import quants

pytest.importorskip("cupy")

from gpucore_cuda.llm.expert_plans import Expert, Matrix, group_size, plan_grouped, plan_slots
from gpucore_cuda.llm.layout import Tiling, codebook_bytes
from gpucore_cuda.llm.plans import Job, plan_matrix, plan_vector


class Card:
    def __init__(self, units, kibibytes, *features):
        self.info, self.units, self.max_shared, self.features = self, units, 1024 * kibibytes, features

    def supports(self, feature):
        return feature in self.features


CARDS = {
    "T4": Card(40, 64),
    "RTX 3060": Card(28, 99, "async_copy"),
    "A100": Card(108, 163, "async_copy"),
    "H100": Card(132, 227, "async_copy", "cuda.bulk_copy", "cuda.dependent_launch", "cuda.wgmma"),
    "RTX 5090": Card(170, 99, "async_copy", "cuda.bulk_copy", "cuda.dependent_launch"),
}
SHAPES = [((8192, 1024, 1024), 8192, False), ((28672, 28672), 8192, True), ((8192,), 28672, False), ((5,), 256, False)]


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("dtype", [*quants.QUANTIZED, dtypes.float16, dtypes.float32], ids=str)
def test_a_large_models_products_fit(name, dtype):
    card = CARDS[name]
    room = card.max_shared - codebook_bytes(Tiling(dtype))
    for rows, inputs, gated in SHAPES:
        job = Job((Tiling(dtype),) * len(rows), rows, inputs, gated)
        for tokens in (1, 16, 32, 4096):
            assert plan_matrix(card, job, tokens).shared <= room
        plan = plan_vector(card, job, normed=True)
        assert plan.shared <= room if plan else inputs > 8192 or dtype is dtypes.float32


# The count of experts, top-k, the model's width, an expert's, and the shared expert's.
MIXTURES = [(128, 8, 2048, 768, 0), (512, 10, 4096, 1024, 1024), (128, 4, 2880, 2880, 0), (128, 8, 2816, 704, 2112)]


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("dtype", [dtypes.mxfp4, dtypes.q8_0, dtypes.float16, dtypes.float32], ids=str)
def test_experts_fit(name, dtype):
    card, tiling = CARDS[name], Tiling(dtype)
    for count, top_k, width, inner, shared in MIXTURES:
        up, down = Matrix(tiling, inner, width), Matrix(tiling, width, inner)
        sizes = [group_size(card, tokens * top_k, count) for tokens in (8, 100, 2048)]
        grouped = [plan_grouped(card, matrix, 2, size, count) for matrix in (up, down) for size in sizes]
        other = Expert(up._replace(rows=shared), down._replace(inputs=shared)) if shared else None
        slots = plan_slots(card, 1, top_k, Expert(up, down), other) or ()
        assert slots or not dtype.quantized
        assert all(plan.shared <= card.max_shared for plan in (*grouped, *slots))
        assert all(plan.schedule.ring_bytes >= 2 * tiling.nbytes or name == "T4" for plan in grouped)


def test_on_hopper_products_overlap_with_the_next_but_not_with_themselves():
    job = Job((Tiling(dtypes.q4_k),), (4096,), 14336, False)
    normed, plain = (plan_vector(CARDS["H100"], job, normed) for normed in (True, False))
    shared, warps, overhead = 228 * 1024, 36, 1024 + 1152  # of a multiprocessor, at 56 registers a thread; of a block
    assert 2 * normed.warps > warps >= normed.warps + plain.warps
    assert 2 * (plain.shared + overhead) > shared >= normed.shared + plain.shared + 2 * overhead
