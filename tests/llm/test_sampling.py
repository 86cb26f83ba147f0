import numpy as np
import pytest

from gpucore import ops
from support.decoders import ids_of, random_ids

CHANCES = np.array([0.02, 0.4, 0.05, 0.25, 0.1, 0.15, 0.03])
DRAWS = 3000


def only(*ids):
    return CHANCES * np.isin(range(len(CHANCES)), ids)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ((1, 0, 1, 0, 1), CHANCES),
        ((0.5, 0, 1, 0, 1), CHANCES**2),
        ((1, 3, 1, 0, 1), only(1, 3, 5)),
        ((1, 0, 0.85, 0, 1), only(1, 3, 5, 4)),
        ((1, 3, 0.8, 0, 1), only(1, 3)),  # top-p is a share of what top-k left
        ((1, 0, 1, 0.1, 1), only(1, 2, 3, 4, 5)),
        ((1, 0, 1, 0, 2), CHANCES ** [1, 2, 1, 1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("vary", ["seeds", "positions"])
def test_frequencies_fit_the_distribution(device, options, wanted, vary):
    seeds, positions = np.arange(DRAWS), np.full(DRAWS, 9)
    seeds, positions = (seeds, positions) if vary == "seeds" else (positions, seeds)
    sampler = ops.Sampler(
        device.asarray([options] * DRAWS, np.float32),
        device.asarray(seeds, np.uint32),
        device.asarray([[1 << 1]] * DRAWS, np.uint32),
        device.asarray(positions, np.int32),
        device.zeros(DRAWS, np.int32),
    )
    ids, _ = ops.sample(device.asarray([np.log(CHANCES)] * DRAWS, np.float32), sampler)
    counts, expected = np.bincount(ids.numpy()[:, 0], minlength=len(CHANCES)), DRAWS * wanted / wanted.sum()
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / np.maximum(expected, 1)).sum() < 27.9  # chi-squared with 6 degrees, at 0.01%


def test_a_seed_repeats_with_a_cached_prefix_or_without(tiny, device):
    from gpucore.llm import LLM

    prompt, options = random_ids(600), {"max_tokens": 20, "temperature": 1.0, "ignore_eos": True}
    with LLM.load(tiny(max_position_embeddings=2048), device) as llm:
        cold = llm.generate(prompt, seed=5, **options).wait()
        warm = llm.generate(prompt, seed=5, **options).wait()
        assert cold.cached_tokens == 0 and warm.cached_tokens >= 512
        assert warm.tokens == cold.tokens
        others = [llm.generate(prompt, seed=seed, **options).wait() for seed in (6, None, None)]
    assert len({each.text for each in (cold, *others)}) == 4


def test_greedy_text_repeats_exactly(llm):
    first, second = (list(llm.generate(random_ids(300), max_tokens=20, ignore_eos=True)) for _ in range(2))
    assert first == second


def test_a_repetition_penalty_covers_the_prompt_and_the_reply(llm):
    prompt = random_ids(100)
    ids = ids_of(llm.generate(prompt, max_tokens=60, repetition_penalty=1e4, ignore_eos=True))
    assert len(set(ids) - set(prompt)) == 60


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_each_filter_at_its_limit_is_greedy(llm, options):
    greedy = ids_of(llm.generate("hello", max_tokens=8))
    assert ids_of(llm.generate("hello", max_tokens=8, **{"temperature": 5} | options)) == greedy
