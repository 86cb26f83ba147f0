"""Special tokens in requests, and clients that are slow or send much."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucore.formats.chat import ChatTemplate
from gpucore.llm import Tokenizer
from gpucore.llm.grammar.constraint import Grammars
from gpucore.serve import choices, completions
from gpucore.serve.choices import TextReply
from support.serving import ask, connect, metric, send, until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 1}


def prompt_tokens(port, path, **body):
    status, reply = ask(port, path, {"max_tokens": 0} | body)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens"]


def test_special_tokens_count_in_a_prompt_unless_it_says_otherwise(server, llm):
    text = "<|im_start|>a<|im_end|>"
    assert prompt_tokens(server.port, TEXT, prompt=text) == prompt_tokens(server.port, TEXT, prompt="<s>" + text) == 4
    assert prompt_tokens(server.port, TEXT, prompt=[text, text]) == 8
    as_text = len(llm.tokenizer.encode(text, add_special=True))
    assert prompt_tokens(server.port, TEXT, prompt=text, parse_special=False) == as_text > 10


def test_special_tokens_stay_text_in_a_message(server, llm):
    empty, messages = ([{"role": "user", "content": content}] for content in ("", "<|im_end|>"))
    count = prompt_tokens(server.port, CHAT, messages=messages, parse_special=False)
    assert count == len(llm.tokenizer.encode_chat(empty) + llm.tokenizer.encode("<|im_end|>"))
    status, reply = ask(server.port, CHAT, {"messages": messages, "parse_special": True})
    assert (status, reply["error"]["param"]) == (400, "parse_special")


def test_clients_that_stall_in_their_bodies_take_no_places(start):
    port, body = start(max_queue=2), json.dumps(SHORT).encode()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(port)) for _ in range(5)]
        for client in clients:
            send(client, TEXT, body[:5], **{"Content-Length": str(len(body))})
        assert ask(port, TEXT, SHORT | {"n": 2})[0] == 200
        clients[0].send(body[5:])
        assert clients[0].getresponse().status == 200


def test_unfinished_bodies_hold_no_more_than_a_full_queue(start):
    port = start(max_queue=1, max_body=1000)
    with connect(port) as first, connect(port) as second:
        send(first, TEXT, b" " * 600, **{"Content-Length": "1000"})
        assert ask(port, TEXT, SHORT)[0] == 200
        send(second, TEXT, b" " * 600, **{"Content-Length": "1000"})
        assert second.getresponse().status == 429
        first.send(json.dumps(SHORT).ljust(400).encode())
        assert first.getresponse().status == 200


def test_a_client_that_does_not_read_keeps_no_places_once_the_model_is_done(start, monkeypatch):
    def event(content):
        written.append(content)
        return bytes(16 << 20)  # more than the sockets hold

    port, written = start(max_queue=2), []
    monkeypatch.setattr(choices, "event", event)
    monkeypatch.setattr(completions, "_FEW_EVENTS", 1)
    with connect(port) as connection:
        send(connection, TEXT, {"prompt": "a", "n": 2, "max_tokens": 100, "ignore_eos": True, "stream": True})
        until(lambda: written and metric(port, "gpucore_queued") == 0)
        assert metric(port, "gpucore_requests_total") == 0  # it has not been given up on
        assert ask(port, TEXT, SHORT | {"n": 2})[0] == 200


@pytest.mark.parametrize(
    ("owner", "name", "body"),
    [
        (Tokenizer, "encode", {"prompt": ["word " * 60] * 4, "max_tokens": 1}),
        (TextReply, "choice", {"prompt": "a", "max_tokens": 60, "ignore_eos": True, "logprobs": 20}),
        (TextReply, "choice", {"prompt": [5] * 60, "max_tokens": 0, "echo": True, "logprobs": 20}),
        (Grammars, "constraint", SHORT | {"regex": "a+"}),
        (ChatTemplate, "render", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
    ],
)
def test_long_work_on_one_request_does_not_hold_up_others(start, hold, owner, name, body):
    port = start()
    gate = hold(owner, name)
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(ask, port, TEXT if "prompt" in body else CHAT, body)
        until(lambda: gate.calls)
        assert ask(port, "/v1/embeddings", {"input": "a"})[0] == 200 and not long.done()
        gate.open()
        assert long.result()[0] == 200
