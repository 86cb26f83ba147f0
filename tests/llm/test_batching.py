import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpucore
from gpucore.llm import LLM, Activity
from gpucore.llm.engine import Engine
from gpucore.llm.passes import Pass
from support.decoders import assert_its_own, plain_device, random_ids

SAMPLED = {"temperature": 1.5, "ignore_eos": True}


@pytest.fixture
def sizes(monkeypatch):
    """How many sequences each pass has had room for."""
    run, seen = Pass.run, []
    monkeypatch.setattr(Pass, "run", lambda self, *args: seen.append(self.shape.sequences) or run(self, *args))
    return seen


def test_sequences_of_different_lengths_join_and_leave(tiny, device, sizes):
    with LLM.load(tiny(types="F16"), device, max_sequences=4) as llm:
        prompts, generations = [random_ids(length, length) for length in (1, 63, 5, 130, 64, 2, 20)], []
        for index, prompt in enumerate(prompts):
            generations.append(llm.generate(prompt, max_tokens=30 - 3 * index, logprobs=index % 2, **SAMPLED))
            next(generations[0]), next(generations[0])
        for index, (prompt, generation) in enumerate(zip(prompts, generations, strict=True)):
            assert generation.wait().completion_tokens == 30 - 3 * index
            assert len(generation.tokens[-1].alternatives) == index % 2
            assert_its_own(llm, prompt, generation.tokens)
    assert max(sizes) == 4


def test_a_full_cache_makes_sequences_wait_and_start_again(tiny, device):
    with LLM.load(tiny(types="F16"), device, context=192, cache_tokens=256) as llm:
        prompts = [random_ids(55 + seed, seed) for seed in range(4)]
        for prompt, reply in zip(prompts, llm.generate_batch(prompts, max_tokens=80, **SAMPLED), strict=True):
            assert reply.completion_tokens == 80
            assert_its_own(llm, prompt, reply.tokens)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_prompts_that_arrive_together_run_their_common_start_once(tiny, kind, seed):
    path, start = tiny(types="F16", max_position_embeddings=1024), random_ids(600)
    with LLM.load(path, plain_device(kind), cache_tokens=4096) as llm:
        llm._engine.scheduler.plan = attrs.evolve(llm.plan, pass_tokens=256)
        prompts = [[*start, last] for last in (5, 6, 7)]
        replies = llm.generate_batch(prompts, max_tokens=4, seed=seed, **SAMPLED)
        assert [reply.cached_tokens >= 512 for reply in replies] == [False, True, True]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_its_own(llm, prompt, reply.tokens)


def test_threads_share_passes(tiny, device, sizes):
    prompts, together = [random_ids(3 + 9 * seed, seed) for seed in range(8)], threading.Barrier(8)

    def ask(prompt):
        generation = llm.generate(prompt, max_tokens=25, **SAMPLED)
        together.wait()
        with device.stream():
            return list(generation)

    with LLM.load(tiny(types="F16"), device) as llm, ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask, prompts))
        assert len(sizes) < 40
        for prompt, tokens in zip(prompts, replies, strict=True):
            assert_its_own(llm, prompt, tokens)


def test_closing_the_model_fails_those_who_wait(host_llm):
    generation = host_llm.generate("hi", ignore_eos=True)
    next(generation)
    host_llm.close()
    for call in (generation.wait, lambda: host_llm.generate("hi"), host_llm.check_residency):
        with pytest.raises(gpucore.NotInitialized, match="was closed"):
            call()


def test_a_reader_whose_token_another_took_waits_for_the_next(host_llm, monkeypatch):
    wait, taken = Engine.wait, []

    def wait_and_be_overtaken(*arguments):
        wait(*arguments)
        monkeypatch.undo()
        taken.append(next(reply))

    monkeypatch.setattr(Engine, "wait", wait_and_be_overtaken)
    reply = host_llm.generate("hi", max_tokens=3, ignore_eos=True, speculate=False)
    assert [token.index for token in reply] == [1, 2] and taken[0].index == 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_forked_during_another_threads_pass_can_generate(host_llm, monkeypatch):
    def paused(self, *args):
        monkeypatch.undo()
        inside.set()
        forked.wait()
        self.run(*args)

    def check():
        assert host_llm.generate("hi", max_tokens=5).wait().text == wanted

    wanted, inside, forked = host_llm.generate("hi", max_tokens=5).wait().text, threading.Event(), threading.Event()
    monkeypatch.setattr(Pass, "run", paused)
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with ThreadPoolExecutor(1) as thread:
        busy = thread.submit(check)
        inside.wait()
        child.start()
        forked.set()
        busy.result()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_an_interrupt_loses_nothing_and_an_error_only_the_batch(tiny, monkeypatch, kind, at):
    def fail_once(error):
        def after_running(self, *args):
            run(self, *args)
            if next(calls) == at:
                raise error

        calls = itertools.count()
        monkeypatch.setattr(Pass, "run", after_running)

    run, prompt = Pass.run, random_ids(70)
    with LLM.load(tiny(types="F16"), plain_device(kind)) as llm:
        fail_once(KeyboardInterrupt)
        generation = llm.generate(prompt, max_tokens=8, **SAMPLED)
        with pytest.raises(KeyboardInterrupt):
            generation.wait()
        assert_its_own(llm, prompt, generation.wait().tokens)

        fail_once(gpucore.OutOfMemory("no room"))
        with pytest.raises(gpucore.OutOfMemory):
            llm.generate_batch([prompt, "hi"], max_tokens=8, **SAMPLED)
        assert llm.activity == Activity(0, 0, 0)
        assert_its_own(llm, prompt, list(llm.generate(prompt, max_tokens=8, **SAMPLED)))


STEMS = [random_ids(140, seed) for seed in range(2)]
START = st.tuples(st.sampled_from(STEMS), st.sampled_from([1, 60, 64, 65, 125, 129]), st.integers(1, 12), st.booleans())


@settings(max_examples=20)
@given(st.lists(st.tuples(START, st.integers(0, 6), st.booleans()), min_size=2, max_size=7))
def test_any_order_of_requests_gives_each_its_own_tokens(tiny, requests):
    path = tiny("smollm", "F32", num_hidden_layers=1)
    with LLM.load(path, plain_device("discrete"), context=192, cache_tokens=256, max_sequences=3) as llm:
        started = []
        for (stem, length, count, seeded), taken, cancel in requests:
            options = {"max_tokens": count, "seed": 1 if seeded else None, "ignore_eos": True}
            started.append((stem[:length], llm.generate(stem[:length], **options)))
            oldest = next(generation for _, generation in started if not generation.finish_reason)
            list(itertools.islice(oldest, taken))
            if cancel:
                oldest.close()
        for prompt, generation in started:
            if generation.wait().tokens:
                assert_its_own(llm, prompt, generation.tokens)
        assert len(list(llm.generate(random_ids(190), ignore_eos=True))) == 2  # so no page was lost


@pytest.mark.parametrize(("prompts", "cause"), [(["a", [], "b"], "prompt 1: .*empty"), ({"id": "a"}, "a list")])
def test_a_batch_names_its_bad_prompt(host_llm, prompts, cause):
    with pytest.raises(gpucore.InvalidArgument, match=cause):
        host_llm.generate_batch(prompts)


def test_an_interrupt_wherever_a_signal_can_land_leaves_the_model_to_other_threads(host_llm):
    def interrupt(frame, event, _):
        watched = frame.f_code.co_filename.endswith(("engine.py", "contextlib.py", "threading.py"))
        if watched and event in ("call", "c_return") and next(places) == at:
            raise KeyboardInterrupt

    for at in itertools.count():  # noqa: B007
        generation, places = host_llm.generate("hi", max_tokens=1), itertools.count()
        other = threading.Thread(target=generation.wait, daemon=True)
        sys.setprofile(interrupt)
        try:
            generation.wait()
            break
        except KeyboardInterrupt:  # while its traceback lives, as it does in a notebook
            other.start()
            other.join(10)
            assert generation.completion_tokens == 1
        finally:
            sys.setprofile(None)
    assert at > 10
