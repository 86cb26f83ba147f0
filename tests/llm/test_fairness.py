"""Who waits for whom. Work is counted in pieces, each of one layer, and never timed."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucore.llm import LLM, Activity
from gpucore.llm.runner import Runner
from gpucore.llm.scheduler import Scheduler
from support.decoders import assert_its_own, ids_of, plain_device, random_ids

SAMPLED = {"temperature": 1.5, "ignore_eos": True}
LONG = {"types": "F16", "max_position_embeddings": 4096}


@pytest.fixture(autouse=True, scope="module")
def a_layer_a_piece():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpucore.llm.runner.PIECE_SECONDS", 0)
        patch.setattr("gpucore.llm.scheduler._DECODE_SHARE", 0)
        yield


@pytest.fixture
def pieces(monkeypatch):
    """Gives how many pieces of work a call takes."""

    def count(call):
        before = len(done)
        call()
        return len(done) - before

    advance, done = Scheduler.advance, []
    monkeypatch.setattr(Scheduler, "advance", lambda self: done.append(None) or advance(self))
    return count


def under_way(generations, pieces=3):
    for generation in generations:
        generation.expect("one call")
    for _ in range(pieces):
        generations[0].advance()
    return generations


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"repetition_penalty": 1.3}])
def test_a_short_request_goes_between_the_layers_of_a_long_prompt(tiny, device, pieces, options):
    with LLM.load(tiny(**LONG), device) as llm:
        prompt, question = random_ids(2500), random_ids(9, seed=1)
        (long,) = under_way([llm.generate(prompt, max_tokens=4, **options, **SAMPLED)], pieces=1)
        short = llm.generate(question, max_tokens=2, **options, **SAMPLED)
        assert pieces(lambda: next(short)) <= 3 and not long.tokens
        assert_its_own(llm, question, short.wait().tokens)
        assert_its_own(llm, prompt, long.wait().tokens)


def test_a_short_request_starts_at_once_behind_prompts_that_overtook_one_another(tiny, monkeypatch):
    prompt, started = Runner.prompt, []
    monkeypatch.setattr(Runner, "prompt", lambda *call: started.append(call[1][0].prompt_tokens) or prompt(*call))
    with LLM.load(tiny(**LONG, num_hidden_layers=12), "cpu") as llm:
        lengths = [4000, 1900, 900, 400, 9]
        generations = []
        for length in lengths:
            generations.append(llm.generate(random_ids(length, length), max_tokens=1))
            generations[-1].advance()
            generations[-1].advance()
        assert started == lengths


def test_pausing_between_layers_changes_no_bit(tiny, device, monkeypatch):
    def run():
        with LLM.load(tiny("gemma3", **LONG), device) as llm:
            return [list(llm.generate(random_ids(300, seed), max_tokens=3, seed=1)) for seed in range(3)]

    paused = run()
    monkeypatch.setattr("gpucore.llm.runner.PIECE_SECONDS", 1000)
    assert run() == paused


def test_a_penalty_sees_its_own_prompt_though_others_step_in_between(tiny, device):
    with LLM.load(tiny(**LONG), device) as llm:
        options = {"repetition_penalty": 1e4, "ignore_eos": True}
        (other,) = under_way([llm.generate([5, 6, 7], max_tokens=100, **options)])
        prompt = list(range(5, 505))
        assert not set(ids_of(llm.generate(prompt, max_tokens=3, **options))) & set(prompt)
        assert len(set(ids_of(other.wait().tokens))) == 100


def test_a_stream_takes_a_step_after_each_piece_of_a_long_prompt(tiny, pieces):
    with LLM.load(tiny(**LONG), "cpu") as llm:
        stream = llm.generate("hi", **SAMPLED)
        next(stream)
        (long,) = under_way([llm.generate(random_ids(3000), **SAMPLED)], pieces=0)
        assert max(pieces(lambda: next(stream)) for _ in range(10)) == 2 and not long.tokens


def test_short_requests_do_not_starve_a_long_one(tiny):
    with LLM.load(tiny(**LONG), "cpu") as llm:
        (long,) = under_way([llm.generate(random_ids(1000), max_tokens=1)])
        shorts = []
        for turn in range(60):
            shorts.append(llm.generate(random_ids(9, turn), max_tokens=1))
            shorts[-1].expect(turn)
            long.advance()
        assert long.finish_reason


@pytest.mark.parametrize("cache_tokens", [512, 4096])
def test_a_request_does_not_wait_for_another_callers_batch(tiny, pieces, cache_tokens):
    with LLM.load(tiny(types="F16"), "cpu", max_sequences=8, cache_tokens=cache_tokens) as llm:
        prompts = [random_ids(70, seed) for seed in range(2000)]
        batch = under_way([llm.generate(prompt, max_tokens=50, **SAMPLED) for prompt in prompts], pieces=12)
        short = llm.generate("hi", max_tokens=3, **SAMPLED)
        assert pieces(lambda: next(short)) <= 3
        for prompt, generation in zip(prompts[:10], batch, strict=False):
            assert_its_own(llm, prompt, generation.wait().tokens)


def test_a_request_that_fits_goes_before_one_that_waits_for_pages(tiny, pieces):
    with LLM.load(tiny(types="F16"), "cpu", cache_tokens=512) as llm:
        first, second, short = (llm.generate(random_ids(n, n), max_tokens=100, **SAMPLED) for n in (200, 300, 5))
        first.expect(1), second.expect(2)
        next(short)
        assert not first.finish_reason and not second.tokens
        assert second.wait().completion_tokens == 100


@pytest.mark.parametrize("read", [0, 1])
def test_generations_that_nobody_reads_hold_up_nothing_and_can_go_on(tiny, device, pieces, read):
    with LLM.load(tiny(types="F16"), device, max_sequences=4, cache_tokens=512) as llm:
        kept = []
        for seed in range(12):
            kept.append(llm.generate(random_ids(30, seed), max_tokens=60, **SAMPLED))
            list(itertools.islice(kept[-1], read))
        new = llm.generate("hi", max_tokens=40, **SAMPLED)
        assert pieces(lambda: next(new)) <= 10
        new.wait()
        assert llm.activity == Activity(0, 12, 0) and max(each.completion_tokens for each in kept) <= 10 * read
        for seed, generation in enumerate(kept):
            assert len(list(generation)) == 60 - read
            assert_its_own(llm, random_ids(30, seed), generation.tokens)


def test_generations_made_while_one_is_being_read_wait_for_their_own_reader(host_llm, pieces):
    stream = host_llm.generate("hi", max_tokens=30, **SAMPLED)
    next(stream)
    later = [host_llm.generate(random_ids(30, seed), max_tokens=5, **SAMPLED) for seed in range(9)]
    assert pieces(stream.wait) == 29 and not any(each.tokens for each in later)
    assert later[0].wait().completion_tokens == 5 and all(each.tokens for each in later)


@pytest.mark.parametrize("order", [list, reversed, "by turns"])
def test_generations_that_are_started_together_and_then_read_share_their_steps(host_llm, pieces, order):
    generations = [host_llm.generate(random_ids(5, seed), max_tokens=30, **SAMPLED) for seed in range(12)]
    if order == "by turns":
        assert pieces(lambda: list(zip(*generations, strict=True))) < 40
    else:
        assert pieces(lambda: [each.wait() for each in order(generations)]) < 70
    assert [each.completion_tokens for each in generations] == [30] * 12


def test_a_prompt_cancelled_between_layers_writes_to_no_page_that_it_gave_up(tiny, device):
    with LLM.load(tiny(types="F16"), device, cache_tokens=256, context=256) as llm:
        prompts = [random_ids(100, seed) for seed in range(3)]
        cancelled, sharing = under_way([llm.generate(each, max_tokens=3, **SAMPLED) for each in prompts[:2]], pieces=1)
        cancelled.close()
        later = llm.generate(prompts[2], max_tokens=3, **SAMPLED).wait()
        assert_its_own(llm, prompts[2], later.tokens)
        assert_its_own(llm, prompts[1], sharing.wait().tokens)


STEMS = [random_ids(150, seed) for seed in range(2)]
NEW = st.tuples(st.sampled_from(STEMS), st.sampled_from([1, 3, 64, 65, 129, 150]), st.sampled_from([None, None, 1]))
ACTION = st.tuples(st.sampled_from(["read", "advance", "expect", "close"]), st.integers(0, 99))


@settings(max_examples=30)
@given(
    st.sampled_from(["cpu", "discrete"]), st.lists(st.tuples(NEW, st.lists(ACTION, max_size=4)), min_size=3, max_size=9)
)
def test_any_mix_of_readers_gives_each_its_own_tokens(tiny, kind, requests):
    path = tiny("smollm", "F32", num_hidden_layers=2)
    with LLM.load(path, plain_device(kind), context=192, cache_tokens=384, max_sequences=3) as llm:
        started = []
        for (stem, length, seed), actions in requests:
            started.append((stem[:length], llm.generate(stem[:length], max_tokens=14, seed=seed, ignore_eos=True)))
            for action, number in actions:
                generation = started[number % len(started)][1]
                if action == "read":
                    list(itertools.islice(generation, number % 11))
                elif action == "expect":
                    generation.expect(number % 2)
                else:
                    getattr(generation, action)()
        for prompt, generation in started:
            if generation.wait().finish_reason != "cancelled":
                assert generation.completion_tokens == 14
                assert_its_own(llm, prompt, generation.tokens)
        assert llm.activity == Activity(0, 0, 0)
        assert len(list(llm.generate(random_ids(190), ignore_eos=True))) == 2  # so no page was lost
