"""Batching, clients that leave, faults, and what /health and /metrics say of them."""

import contextlib
import gc
import itertools
import json
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.llm.runner import Runner
from gpucore.serve import Server, completions, relay
from support.serving import ask, connect, events, metric, send, stream, until

LONG = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "temperature": 0}


def test_the_port_opens_only_when_the_models_are_warm(llm, monkeypatch):
    def warm(_):
        with pytest.raises(ConnectionRefusedError):
            ask(server.port, "/health")
        warmed.append(True)

    server, warmed = Server(port=0), []
    monkeypatch.setattr(completions.CompletionService, "warm", warm)
    with server.running(llm):
        assert warmed and ask(server.port, "/health")[0] == 200


def test_generations_run_as_one_batch(start, hold, llm):
    port, gate = start(), hold()
    with ThreadPoolExecutor(8) as threads:
        replies = [threads.submit(stream, port, LONG | {"max_tokens": 30}) for _ in range(8)]
        until(lambda: llm.activity.waiting == 8)
        gate.open()
        assert [reply.result()[1] for reply in replies] == [30] * 8
    assert len(gate.calls) < 3 * 30


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5, 6, 7]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": ""}]}),
    ],
)
def test_a_burst_of_requests_starts_in_one_pass(start, hold, monkeypatch, path, body):
    monkeypatch.setattr(relay, "_COALESCE_SECONDS", 60)
    port = start()
    first, passes = hold(completions.CompletionService, "parse"), hold(Runner, "prompt")
    passes.open()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(port)) for _ in range(12)]
        for client in clients:  # the rest connect while the event loop is busy with the first
            send(client, path, body | {"max_tokens": 2})
            until(lambda: first.calls)
        first.open()
        assert [client.getresponse().status for client in clients] == [200] * 12
    assert [len(sequences) for _, sequences, _ in passes.calls] == [12]


def test_the_usual_passes_are_warmed_last(llm, start, monkeypatch):
    monkeypatch.setattr("gpucore.llm.runner._MAX_KEPT", 4)
    start()
    assert [shape.alternatives for shape in llm._engine.scheduler.runner._kept] == [0] * 4


def test_the_vocabulary_is_indexed_for_grammars_before_the_port_opens(gguf_path, monkeypatch):
    with LLM.load(gguf_path, "cpu", context=64) as llm, Server(port=0).running(llm) as server:
        monkeypatch.delattr("llguidance.LLTokenizer")
        assert ask(server.port, "/v1/completions", {"prompt": "a", "regex": "b"})[1]["choices"][0]["text"] == "b"


def test_tokens_are_sent_while_the_model_runs(start, hold):
    port, gate = start(), hold()
    with connect(port) as connection:
        send(connection, "/v1/completions", LONG | {"stream": True})
        gate.allow(10)
        assert next(events(connection.getresponse()))["choices"][0]["finish_reason"] is None


def test_quick_tokens_share_chunks_but_the_first_and_last_do_not_wait(start, monkeypatch):
    def deliver(ready):
        sent.append({choice.index: len(piece.tokens) for choice, piece in ready.items()})
        real(ready)

    sent, real, port = [], relay._deliver, start()
    monkeypatch.setattr(relay, "_deliver", deliver)
    monkeypatch.setattr(relay, "_COALESCE_SECONDS", 60)
    monkeypatch.setattr(relay, "_DELTAS_A_SECOND", 1)
    monkeypatch.setattr(relay, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # a second a step
    assert stream(port, LONG | {"n": 4, "max_tokens": 11})[1] == 4 * 11
    assert sent == [dict.fromkeys(range(4), count) for count in (1, 4, 4, 2)]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_frees_its_slot(start, hold, llm, streamed):
    port, gate = start(), hold()
    with connect(port) as connection:
        send(connection, "/v1/completions", LONG | {"stream": streamed, "n": 2})
        gate.allow(10)
        until(lambda: llm.activity.running == 2)
        assert metric(port, 'gpucore_sequences{state="running"}') == 2
    until(lambda: metric(port, "gpucore_queued") == 0)
    assert llm.activity.running == 0 and metric(port, 'gpucore_requests_total{route="/v1/completions",status="499"}')


def test_embeddings_that_wait_run_together_and_fail_alone(start, hold, embedder, monkeypatch):
    def embed(self, texts, **options):
        if "poison" in texts:
            raise gpucore.InferenceFailed("not finite")
        return real(self, texts, **options)

    texts, real, port = ["first", "second", "poison", "gone", "last"], Embedder.embed, start()
    wanted = embedder.encode(texts)
    monkeypatch.setattr(Embedder, "embed", embed)
    gate = hold(Embedder, "embed")
    with contextlib.ExitStack() as stack:
        clients = {text: stack.enter_context(connect(port)) for text in texts}
        for count, text in enumerate(texts, 1):
            send(clients[text], "/v1/embeddings", {"input": text})
            until(lambda count=count: gate.calls and metric(port, "gpucore_queued") == count)
        clients.pop("gone").close()
        until(lambda: metric(port, "gpucore_queued") == 4)
        gate.open()
        replies = {text: json.load(client.getresponse()) for text, client in clients.items()}
    assert [call[1] for call in gate.calls[:2]] == [["first"], ["second", "poison", "last"]]
    assert replies.pop("poison")["error"]["code"] == "GPU-E100"
    for text, reply in replies.items():
        assert np.allclose(reply["data"][0]["embedding"], wanted[texts.index(text)], atol=1e-5)


def test_an_abandoned_embedding_is_freed_without_the_collector(start, hold, monkeypatch, request):
    def embed(self, texts, **options):
        vectors = np.empty(1)  # lives as long as a traceback holds this frame
        results.append(weakref.ref(vectors))
        return real(self, texts, **options)

    results, real, port = [], Embedder.embed, start()
    monkeypatch.setattr(Embedder, "embed", embed)
    gate = hold(Embedder, "embed")
    request.addfinalizer(gc.enable)
    gc.disable()
    with connect(port) as connection:
        send(connection, "/v1/embeddings", {"input": "gone"})
        until(lambda: gate.calls)
    until(lambda: metric(port, "gpucore_queued") == 0)
    gate.open()
    assert ask(port, "/v1/embeddings", {"input": "next"})[0] == 200
    assert results[0]() is None


@pytest.mark.parametrize(
    ("error", "status", "code"), [(gpucore.OutOfMemory("full"), 503, "GPU-E104"), (KeyError("secret"), 500, "GPU-E099")]
)
def test_a_fault_fails_its_requests_and_the_next_works(start, monkeypatch, error, status, code):
    def fail(*_):
        raise error

    port = start()
    with monkeypatch.context() as patch, connect(port) as connection:
        patch.setattr(Runner, "step", fail)
        got, reply = ask(port, "/v1/completions", LONG)
        assert (got, reply["error"]["code"]) == (status, code) and "secret" not in str(reply)
        send(connection, "/v1/completions", LONG | {"stream": True})
        first, last = events(connection.getresponse())
        assert first["choices"][0]["finish_reason"] is None and last == reply
    assert stream(port, LONG)[1] == 400
    assert ask(port, "/health")[1]["errors"] == {code: 2}


def test_a_stream_that_fails_before_its_first_token_gets_a_status(start, monkeypatch):
    def fail(*_):
        raise gpucore.OutOfMemory("full")

    port = start()
    monkeypatch.setattr(Runner, "prompt", fail)
    status, reply = ask(port, "/v1/completions", LONG | {"prompt": [5, 6, 7], "stream": True})
    assert (status, reply["error"]["code"]) == (503, "GPU-E104")


def test_health_fails_once_the_device_is_lost(start, llm, monkeypatch):
    port = start()
    status, report = ask(port, "/health")
    assert status == 200 and report["devices"][0]["memory"]["used"] > llm.nbytes == report["models"][0]["bytes"]
    assert [model["resident"] for model in report["models"]] == [True, True]

    monkeypatch.setattr(llm.device, "problem", gpucore.DeviceLost("an illegal address"))
    status, report = ask(port, "/health")
    assert (status, report["status"]) == (503, "failing") and "GPU-E117" in report["devices"][0]["error"]
    for path, body in [("/v1/completions", LONG), ("/v1/embeddings", {"input": "a"})]:
        status, reply = ask(port, path, body)
        assert (status, reply["error"]["code"]) == (503, "GPU-E117")
    assert metric(port, "gpucore_device_up") == 0


def test_health_fails_if_weights_are_not_resident(start, llm, monkeypatch):
    port = start()
    monkeypatch.setattr(llm.device, "raw_resident", lambda handle: False)
    status, report = ask(port, "/health")
    assert status == 503 and not report["models"][0]["resident"] and "GPU-E109" in report["models"][0]["error"]


def test_metrics_count_tokens_and_errors(start):
    port = start(truncate=True)
    stream(port, LONG | {"prompt": [5, 6, 7], "max_tokens": 9})
    ask(port, "/v1/embeddings", {"input": "word " * 100})
    ask(port, "/v1/embeddings", {})
    tokens = [metric(port, f'gpucore_tokens_total{{kind="{kind}"}}') for kind in ("prompt", "completion", "embedded")]
    assert tokens == [3, 9, 48]
    assert metric(port, 'gpucore_errors_total{code="GPU-E122"}') == 1
    assert metric(port, "gpucore_request_seconds_count") == 3


def test_metrics_count_drafts(gguf_path):
    with LLM.load(gguf_path, "cpu", draft=gguf_path, context=64) as llm, Server(port=0).running(llm) as server:
        for speculate in (False, True):
            stream(server.port, LONG | {"max_tokens": 40, "speculate": speculate})
            drafted, accepted = (
                metric(server.port, f'gpucore_tokens_total{{kind="{kind}"}}') for kind in ("drafted", "accepted")
            )
            assert 0 < accepted <= drafted if speculate else accepted == drafted == 0


def test_both_models_and_probes_share_a_device_without_compiling(device, gguf_path, encoder_path, caplog):
    text = {"prompt": "Once upon a time", "max_tokens": 8, "ignore_eos": True}
    calls = [("/v1/completions", text), ("/v1/embeddings", {"input": ["a b", "c"]}), ("/health", None)] * 6
    # Which of those run together is up to chance, so these make each size of batch.
    sizes = [("/v1/completions", text | {"n": count}) for count in range(1, 5)]
    sizes += [("/v1/embeddings", {"input": ["a b", "c"] * count}) for count in range(1, 7)]
    others = {"regex": "a+", "ignore_eos": False}, {"presence_penalty": 1}, {"echo": True, "logprobs": 1}
    sizes += [("/v1/completions", text | each) for each in (*others, {"prompt": [5] * 30, "logit_bias": {"5": 100}})]
    with (
        LLM.load(gguf_path, device, context=64, max_sequences=4) as llm,
        Embedder.load(encoder_path, device) as embedder,
        Server(port=0).running(llm, embedder) as server,
        ThreadPoolExecutor(12) as threads,
        caplog.at_level(logging.INFO, "gpucore"),
    ):
        caplog.clear()  # loading may have been logged, if another test left the logger's level low
        replies = [*threads.map(lambda call: ask(server.port, *call), calls), *(ask(server.port, *s) for s in sizes)]
        assert {status for status, _ in replies} == {200}, replies
        assert [record.message for record in caplog.records if record.name.startswith("gpucore")] == []
        assert np.allclose(replies[1][1]["data"][1]["embedding"], embedder.encode("c"), atol=2e-3)
