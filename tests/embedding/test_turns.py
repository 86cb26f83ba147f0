"""The order in which the calls of several threads run."""

import math
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpucore.embedding import Embedder, pace
from gpucore.embedding.pipeline import Pipeline
from gpucore.embedding.runner import Runner
from gpucore.embedding.turns import Turns
from gpucore.formats.encoder import Encoder
from support.encoder_models import cosines

LONG = [f"{index} " + "a b " * 30 for index in range(20)]  # a batch each


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def short_call_during(embedder, monkeypatch, owner, method, describe):
    """Make a short call arrive in the third call of a method for LONG. Gives what `describe` made of each call."""
    wanted, log, real = (embedder.encode(LONG), embedder.encode("c")), [], getattr(owner, method)

    def logged(*arguments):
        log.append(describe(*arguments))
        if len(log) == 3:
            short.append(threads.submit(embedder.encode, "c"))
            until(lambda: embedder._runner.turns.waiting)
        return real(*arguments)

    monkeypatch.setattr(owner, method, logged)
    with ThreadPoolExecutor(1) as threads:
        short = []
        np.testing.assert_array_equal(embedder.encode(LONG), wanted[0])
        np.testing.assert_array_equal(short[0].result(), wanted[1])
    return log


def test_a_short_call_starts_after_the_batch_under_way(device, tiny, monkeypatch):
    monkeypatch.setattr(pace, "PIECE_SECONDS", math.inf)
    embedder = Embedder.load(tiny, device, batch_tokens=48)
    log = short_call_during(embedder, monkeypatch, Runner, "_describe", lambda _, tokens, *rest: len(tokens.ids))
    assert log == [48] * 3 + [3] + [48] * 17


def test_on_a_slow_device_it_starts_within_a_batch_and_no_vector_changes(device, tiny, monkeypatch):
    monkeypatch.setattr(pace, "PIECE_SECONDS", math.inf)
    embedder = Embedder.load(tiny, device, batch_tokens=48)
    whole = embedder.encode(LONG)
    monkeypatch.setattr(pace, "PIECE_SECONDS", 0)
    log = short_call_during(embedder, monkeypatch, Pipeline, "forward", lambda _, i, *rest: (len(i.ids), *rest[-1]))
    assert [(size == 48, block) for size, block in log[:4]] == [(True, 0), (True, 1), (True, 2), (False, 0)]
    np.testing.assert_array_equal(embedder.encode(LONG), whole)


def test_no_more_than_a_piece_is_left_queued(mock, tiny, monkeypatch):
    embedder = Embedder.load(tiny, mock, batch_tokens=48)
    runner = embedder._runner
    monkeypatch.setattr(runner.pace, "_learn", lambda: None)
    for seconds, most in [(0.001, 3), (0.04, 1), (0.09, 0)]:
        runner.pace.seconds_a_token, queued = seconds / 48, []
        embedder.embed(LONG, progress=lambda _, queued=queued: queued.append(len(runner._queued)))
        assert max(queued) == most


def test_new_calls_go_first_but_long_work_has_a_piece_of_every_round():
    turns, order = Turns(), []

    def arrive(name):
        def piece():
            order.append(name)
            for later in {"first": ["long 1", "long 2", "a", "b"], "a": ["c"], "c": ["d"]}.get(name, ()):
                waiting = turns.waiting
                threads.submit(arrive, later)
                until(lambda waiting=waiting: turns.waiting > waiting)

        turns.run(piece, new="long" not in name)

    with ThreadPoolExecutor(6) as threads:
        arrive("first")
        until(lambda: len(order) == 7)
    assert order == ["first", "a", "b", "long 1", "c", "long 2", "d"]


def test_a_slow_progress_callback_holds_nobody_up(tiny):
    embedder, others = Embedder.load(tiny, "cpu", batch_tokens=48), []
    with ThreadPoolExecutor(1) as threads:
        embedder.embed(LONG, progress=lambda _: others.append(threads.submit(embedder.encode, "c").result(30)))
    assert len(others) == len(LONG)


def test_a_few_texts_do_not_queue_for_the_tokenizers_threads(tiny, monkeypatch):
    def encode_packed(encoder, texts):
        sizes.append(len(texts))
        if threading.current_thread() is not threading.main_thread():
            answered.wait()
        return real(encoder, texts)

    embedder, sizes, answered, real = Embedder.load(tiny, "cpu"), [], threading.Event(), Encoder.encode_packed
    wanted = embedder.encode(LONG[:3])
    monkeypatch.setattr(Encoder, "encode_packed", encode_packed)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(embedder.encode, ["a"] * 300)
        until(lambda: len(sizes) == 2)
        vectors = embedder.encode(LONG[:3])
        answered.set()
    assert sizes[2:] == [1, 1, 1]
    np.testing.assert_array_equal(vectors, wanted)


def test_threads_on_streams_of_their_own(mock, tiny):
    def encode(texts):
        with mock.stream():
            return embedder.encode(texts)

    embedder, groups = Embedder.load(tiny, mock, batch_tokens=48), [LONG, LONG[::-1], LONG[::2]]
    with ThreadPoolExecutor(3) as threads:
        for texts, vectors in zip(groups, list(threads.map(encode, groups)), strict=True):
            np.testing.assert_array_equal(vectors, embedder.encode(texts))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_turn_can_embed(tiny, monkeypatch):
    def held(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return describe(*arguments)

    def child():
        assert cosines(embedder.encode(texts), wanted).min() > 0.9999

    embedder, texts = Embedder.load(tiny, "cpu"), LONG * 20
    wanted, describe, inside, forked = embedder.encode(texts), Runner._describe, threading.Event(), threading.Event()
    monkeypatch.setattr(Runner, "_describe", held)
    with ThreadPoolExecutor(1) as threads:
        parents = threads.submit(embedder.encode, texts)
        inside.wait()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        forked.set()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    np.testing.assert_array_equal(parents.result(), wanted)
