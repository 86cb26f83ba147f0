"""`gpucore serve` as a process."""

import gc
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from gpucore.cli import main
from gpucore.embedding import Golden
from gpucore.serve import Server
from support.serving import ask, connect, events, metric, send, serve_command, stream, until

LONG = {"prompt": "a", "ignore_eos": True, "stream": True}
signals = pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM ends a process at once")


def refuses(port):
    try:
        ask(port, "/health")
    except ConnectionError:
        return True
    return False


@signals
def test_sigterm_lets_requests_finish(gguf_path):
    arguments = "--llm", gguf_path, "--device", "cpu", "--drain-seconds", 300
    with serve_command(*arguments, GPUCORE_API_KEY="k") as (process, port):
        assert ask(port, "/v1/models")[0] == 401
        with connect(port) as connection:
            send(connection, "/v1/completions", LONG | {"max_tokens": 2000}, Authorization="Bearer k")
            chunks = events(connection.getresponse())
            assert next(chunks)["choices"][0]["finish_reason"] is None
            process.send_signal(signal.SIGTERM)
            until(lambda: refuses(port))
            assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert (process.wait(60), process.stderr.read()) == (0, "")


@signals
@pytest.mark.parametrize("drain", [0, 300], ids=["the drain limit", "Ctrl-C while draining"])
def test_a_reply_that_is_cut_off_ends_in_an_error(gguf_path, drain):
    with serve_command("--llm", gguf_path, "--device", "cpu", "--drain-seconds", drain) as (process, port):
        with connect(port) as connection:
            send(connection, "/v1/completions", LONG | {"n": 64, "max_tokens": 8000})
            chunks = events(connection.getresponse())
            next(chunks)
            process.send_signal(signal.SIGTERM)
            if drain:
                until(lambda: refuses(port))
                process.send_signal(signal.SIGINT)
            assert list(chunks)[-1]["error"]["code"] == "GPU-E123"
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()


def test_wrong_golden_vectors_keep_the_port_closed(encoder_path, tmp_path):
    golden = Golden.compute(encoder_path)
    golden.write(tmp_path / "right.json")
    Golden(golden.texts, golden.vectors[::-1]).write(tmp_path / "wrong.json")
    arguments = "--embedder", encoder_path, "--device", "cpu", "--golden"
    with serve_command(*arguments, tmp_path / "right.json") as (process, port):
        assert ask(port, "/v1/completions", {"prompt": "a"})[0] == 404
        process.kill()
        assert "passes on cpu:0" in process.stderr.read()
    with pytest.raises(AssertionError, match="GPU-E107"), serve_command(*arguments, tmp_path / "wrong.json"):
        pass


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("", 2),
        ("--llm x --golden y", 2),
        ("--llm x --dtype float16", 2),
        ("--embedder x --context 9", 2),
        ("--embedder x --draft y", 2),
        ("--llm x --reranker-alias y", 2),
        ("--llm x --host 0.0.0.0", 122),
        ("--llm x --port 0 --device mock", 115),
    ],
)
def test_it_refuses_before_loading_anything(arguments, code, mock):
    assert CliRunner().invoke(main, ["serve", *arguments.split()], env={"GPUCORE_API_KEY": None}).exit_code == code


@pytest.mark.parametrize(
    "line",
    [
        "--llm {llm} --revision v1",
        "--embedder {embedder} --revision v1",
        "--reranker {embedder} --revision v1",
        "{embedder} {llm} --revision v1",
        "--llm {llm} --embedder {embedder} --embedder-revision v1",
    ],
)
def test_a_revision_reaches_its_model(gguf_path, encoder_path, line, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    arguments = [word.format(llm=gguf_path, embedder=encoder_path) for word in line.split()]
    result = CliRunner().invoke(main, ["serve", *arguments, "--port", "0", "--device", "cpu"])
    assert "revision is for hub names" in result.stderr


@pytest.mark.parametrize(
    ("line", "ids", "kinds"),
    [
        ("{llm} --context 64 --draft {llm}", "tiny", "LLM"),
        ("{embedder} --alias small --alias other", "small other", "Embedder"),
        ("{reranker} --truncate", "ranker", "Reranker"),
        ("{embedder} {reranker} {llm} --alias e --reranker-alias r", "tiny e r", "LLM Embedder Reranker"),
        ("--llm {llm} --embedder {embedder} --alias gpt-4o", "gpt-4o bert", "LLM Embedder"),
    ],
)
def test_models_are_served_as_what_they_are(gguf_path, encoder_path, reranker_path, line, ids, kinds, monkeypatch):
    def run(server, llm, embedder, ready, reranker):
        with server.running(llm, embedder, reranker=reranker):
            seen.append([card["id"] for card in ask(server.port, "/v1/models")[1]["data"]])
            seen.append([type(model).__name__ for model in (llm, embedder, reranker) if model])

    seen = []
    monkeypatch.setattr(Server, "run", run)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    words = [word.format(llm=gguf_path, embedder=encoder_path, reranker=reranker_path) for word in line.split()]
    result = CliRunner().invoke(main, ["serve", *words, "--port", "0", "--device", "cpu"])
    assert seen == [ids.split(), kinds.split()], result.output


def test_two_models_of_a_kind_are_refused(gguf_path):
    result = CliRunner().invoke(main, ["serve", str(gguf_path), str(gguf_path)])
    assert result.exit_code == 2 and "both generators" in result.stderr


def test_collections_skip_what_was_loaded_before_serving(gguf_path, monkeypatch, request):
    def run(server, llm, embedder, ready, reranker):
        with server.running(llm):
            ready()
            walked.append(any(each is llm for each in gc.get_objects()))

    walked = []
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(Server, "run", run)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    CliRunner().invoke(main, ["serve", "--llm", str(gguf_path), "--device", "cpu", "--port", "0", "--context", "64"])
    assert walked == [False]


@pytest.mark.parametrize(("package", "missing", "extra"), [("serve", "uvicorn", "serve"), ("cluster", "ray", "ray")])
def test_a_missing_extra_names_its_fix(package, missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; import gpucore.{package}"
    assert (
        f"pip install '.[{extra}]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("requests", [400, pytest.param(10_000, marks=pytest.mark.slow)])
@signals
def test_mixed_traffic_leaves_memory_flat_and_replies_unmixed(gguf_path, encoder_path, llm, embedder, requests):
    def request(number):
        rng, which = random.Random(number), number % len(texts)
        body = {"prompt": texts[which], "max_tokens": 10, "temperature": 0}
        match rng.choice(["stream", "stream", "chat", "embed", "embed", "leave", "cut", "bad"]):
            case "stream":
                assert stream(port, body)[0] == completions[which]
            case "chat":
                asked = {"messages": chats[which], "max_tokens": 10, "temperature": 0}
                assert ask(port, "/v1/chat/completions", asked)[1]["choices"][0]["message"]["content"] == replies[which]
            case "embed":
                chosen = rng.sample(range(len(texts)), rng.randint(1, 5))
                rows = ask(port, "/v1/embeddings", {"input": [texts[index] for index in chosen]})[1]["data"]
                assert np.allclose([row["embedding"] for row in rows], vectors[chosen], atol=1e-4)
            case "leave":
                with connect(port) as connection:
                    send(
                        connection,
                        "/v1/completions",
                        body | {"max_tokens": 400, "stream": (streamed := number % 2 > 0)},
                    )
                    if streamed:
                        next(events(connection.getresponse()))
            case "cut":
                with connect(port) as connection:
                    send(connection, "/v1/embeddings", b'{"input', **{"Content-Length": "99"})
            case "bad":
                wrong = rng.choice(
                    [rng.randbytes(40), body | {"top_p": 2}, body | {"prompt": [[1], [-1]]}, body | {"n": 999}]
                )
                assert ask(port, "/v1/completions", wrong)[0] in (400, 413)

    def memory_after(numbers):
        with ThreadPoolExecutor(24) as threads:
            list(threads.map(request, numbers))
        until(lambda: metric(port, "gpucore_queued") == 0)
        # Which passes the model has kept recorded is up to chance, so these put the same ones in their place.
        for length in sorted([*range(2, 42)] * 2):
            ask(port, "/v1/completions", {"prompt": fresh.choices(range(5, 200), k=length), "max_tokens": 1})
        server = psutil.Process(process.pid)
        on_device = metric(port, 'gpucore_memory_bytes{device="cpu:0",kind="used"}')
        until(lambda: [each.status for each in server.net_connections()] == ["LISTEN"])
        return np.array([server.memory_info().rss / 2**20, on_device / 2**20, server.num_fds()])

    fresh = random.Random(0)  # prompts that share no cached prefix
    texts = [f"{number} is the number of this client" for number in range(37)]
    chats, vectors = [[{"role": "user", "content": text}] for text in texts], embedder.encode(texts)
    completions = [llm.generate(text, max_tokens=10).wait().text for text in texts]
    replies = [llm.chat(chat, max_tokens=10).wait().text for chat in chats]
    models = "--llm", gguf_path, "--embedder", encoder_path, "--device", "cpu", "--context", 512
    with serve_command(*models) as (process, port):
        memory_after(range(-600, 0))  # the model records a pass for each size of batch as it first meets it
        early, late = memory_after(range(requests // 3)), memory_after(range(requests // 3, requests))
        print("MiB of the process, MiB on the device, descriptors:", early, late)
        assert (late - early < [12, 2, 4]).all()
        assert metric(port, "gpucore_sequences") == 0 and ask(port, "/health")[1]["errors"] == {}
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
