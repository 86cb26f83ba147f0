import pytest

from gpucore.search import Index, passes
from gpucore_cpu.native import usable_forms, use_form
from support.neighbours import assert_exact, make

LESSER = [form for form in usable_forms() if form.name in ("avx2", "neon", "generic")]


@pytest.mark.parametrize("form", LESSER, ids=repr)
def test_search_is_exact_on_lesser_instruction_sets(form, monkeypatch):
    monkeypatch.setattr(passes, "_SMALL", 0)
    monkeypatch.setattr(passes, "_SHARED_READS", 1)
    with use_form(form):
        for width, k in [(100, 5), (790, 5), (100, 200)]:
            vectors, queries = make("spiky", 2000, width, 9)
            assert_exact(Index(vectors, device="cpu").search(queries, k), vectors, queries, "cosine", k)
