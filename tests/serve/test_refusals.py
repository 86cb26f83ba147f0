"""Bad bodies, limits and strangers."""

import json
import socket
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import gpucore
from gpucore.embedding import Embedder
from gpucore.serve import Server, choices, exchange
from gpucore.serve.access import Guard
from gpucore.serve.bodies import CompletionBody
from gpucore.serve.chat_body import ChatBody
from gpucore.serve.embeddings import EmbeddingBody
from gpucore.serve.rerank import RerankBody
from gpucore.serve.responses_body import ResponsesBody
from gpucore.serve.settings import Settings
from gpucore.serve.tokens import DetokenizeBody, TokenizeBody
from support.serving import ask, connect, metric, send, until

TEXT, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
HI = {"role": "user", "content": "Hi"}
RESPOND, RERANK, TOKENIZE, DETOKENIZE = "/v1/responses", "/v1/rerank", "/tokenize", "/detokenize"
GOOD = {
    TEXT: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": [HI], "max_tokens": 2},
    RESPOND: {"input": "a", "max_tokens": 2},
    EMBED: {"input": "a"},
    RERANK: {"query": "a", "documents": ["b"]},
    TOKENIZE: {"content": "a"},
    DETOKENIZE: {"tokens": [5]},
}
DEEP = '{"a":' * 600 + "1" + "}" * 600
UNIQUE = {"type": "array", "uniqueItems": True}
DEEP_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": DEEP}}]}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "change", "status", "code", "words"),
    [
        (TEXT, {"prompt": None}, 400, 122, "prompt must be a text"),
        (TEXT, {"prompt": []}, 400, 122, "prompt must be a text"),
        (TEXT, {"prompt": ["a", 1]}, 400, 122, "prompt must be a text"),
        (TEXT, {"prompt": [[1], [999]]}, 400, 122, "999 is no token id"),
        (TEXT, {"prompt": [1] * 513}, 400, 122, "the context holds 512"),
        (TEXT, {"prompt": "a" * 20_000}, 413, 122, "20,000 characters"),
        (TEXT, {"temperature": -1}, 400, 122, "temperature must be"),
        (TEXT, {"temperature": "1"}, 400, 122, "temperature: "),
        (TEXT, {"max_tokens": True}, 400, 122, "max_tokens: "),
        (TEXT, {"stop": [""]}, 400, 122, "stop must be"),
        (TEXT, {"prompt": ["a"] * 2049}, 413, 122, "prompt has 2,049 prompts"),
        (TEXT, {"n": 257}, 413, 122, "257 choices"),
        (TEXT, {"best_of": 2}, 400, 112, "best_of; leave it out, or set it to 1"),
        (TEXT, {"logit_bias": {"word": 1}}, 400, 122, "logit_bias must be an object of token ids"),
        (TEXT, {"temprature": 0}, 400, 112, "temprature"),
        (TEXT, {"stream_options": {"other": 1}}, 400, 112, "stream_options.other"),
        (CHAT, {"messages": []}, 400, 122, "messages: "),
        (CHAT, {"messages": [HI] * 2049}, 413, 122, "2,049 messages"),
        (CHAT, {"messages": [HI | {"content": [0] * 2049}]}, 413, 122, "2,049 messages or parts"),
        (CHAT, {"messages": [HI, {"role": "judge", "content": "1"}]}, 400, 122, "messages.1.role"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, 122, "the content of message 0"),
        (CHAT, {"messages": [HI, BAD_CALL]}, 400, 122, "call in message 1 are not JSON"),
        (CHAT, {"messages": [HI, DEEP_CALL]}, 400, 122, "nested too deeply"),
        (CHAT, {"messages": [HI | {"tool_calls": [0] * 2049}]}, 413, 122, "2,049 messages or parts"),
        (CHAT, {"messages": [HI | {"audio": {"id": "x"}}]}, 400, 112, "messages.0.audio"),
        (CHAT, {"messages": [HI | {"content": [PICTURE]}]}, 400, 112, "messages.0.content.0.image_url"),
        (CHAT, {"tools": [{"type": "function"}]}, 400, 122, "a tool is like"),
        (CHAT, {"tools": [{"type": "custom"}]}, 400, 112, "tools of the type custom"),
        (CHAT, {"tools": [{}] * 2049}, 413, 122, "2,049 tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, 122, "but no schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": UNIQUE}, 400, 122, "not both"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, 400, 122, "not both"),
        (CHAT, {"verbosity": "low"}, 400, 112, "verbosity"),
        (RESPOND, {"previous_response_id": "resp_1"}, 400, 112, "stores nothing"),
        (RESPOND, {"input": [{"type": "item_reference", "id": "x"}]}, 400, 112, "items of the type item_reference"),
        (RESPOND, {"input": [HI | {"content": [{"type": "input_image", "image_url": "x"}]}]}, 400, 112, "image_url"),
        (RESPOND, {"tools": [{"type": "web_search"}]}, 400, 112, "web_search"),
        (RESPOND, {"background": True}, 400, 112, "background"),
        (RESPOND, {"n": 2}, 400, 122, "n must be 1"),
        (RESPOND, {"metadata": json.loads(DEEP)}, 400, 122, "nested too deeply"),
        (RERANK, {"documents": [1]}, 400, 122, "documents must be a list"),
        (RERANK, {"documents": None}, 400, 122, "documents must be a list"),
        (RERANK, {"documents": ["a"] * 2049}, 413, 122, "2,049 documents"),
        (RERANK, {"documents": ["a", "word " * 100]}, 400, 122, "document 1 is over the 48 tokens"),
        (RERANK, {"max_tokens_per_doc": 9}, 400, 112, "max_tokens_per_doc"),
        (TOKENIZE, {"prompt": "b"}, 400, 122, "give one of"),
        (TOKENIZE, {"content": "a" * 20_000}, 413, 122, "20,000 characters"),
        (DETOKENIZE, {"tokens": [999]}, 400, 122, "999 is not a token id"),
        (CHAT, {"max_completion_tokens": 3}, 400, 122, "not both"),
        (CHAT, {"top_logprobs": 3}, 400, 122, "needs logprobs"),
        (EMBED, {"input": [[1, 2]]}, 400, 122, "check_embedding_ctx_length=False"),
        (EMBED, {"input": ["a"] * 2049}, 413, 122, "2,049 texts"),
        (EMBED, {"input": ["a", "b" * 1537]}, 400, 122, "text 1 is over the 1,536 characters"),
        (TEXT, {"prompt": [[1], [1] * 513, [1]]}, 400, 122, "the context holds 512"),
        (EMBED, {"input": "\ud800"}, 400, 122, "not valid JSON"),
        (EMBED, {"dimensions": 65}, 400, 122, "from 1 to 64"),
        (EMBED, {"encoding_format": "int8"}, 400, 122, "'float' or 'base64'"),
    ],
)
def test_a_bad_field_is_named(server, llm, path, change, status, code, words):
    got, reply = ask(server.port, path, GOOD[path] | change)
    assert (got, reply["error"]["code"]) == (status, f"GPU-E{code}")
    assert words in reply["error"]["message"]
    assert llm.activity.running == llm.activity.waiting == 0


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (TEXT, "max_tokens", -1),
        (TEXT, "temperature", -1),
        (TEXT, "top_k", -1),
        (TEXT, "top_p", 2),
        (TEXT, "logprobs", 21),
        (TEXT, "prompt", [999]),
        (CHAT, "min_p", 1.5),
        (CHAT, "repetition_penalty", 0),
        (CHAT, "top_logprobs", 21),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "messages", [HI] * 200),
        (CHAT, "presence_penalty", 3),
        (CHAT, "logit_bias", {"999": 1}),
        (CHAT, "regex", "("),
        (CHAT, "json_schema", UNIQUE),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"name": "x", "schema": UNIQUE}}),
        (CHAT, "tools", [{"name": "f"}]),  # this template has no place for them
        (CHAT, "tool_choice", "required"),
        (CHAT, "reasoning_effort", "much"),
        (CHAT, "chat_template_kwargs", {"messages": []}),
        (RESPOND, "reasoning", {"effort": "much"}),
        (RESPOND, "text", {"format": {"type": "json_schema", "name": "x", "schema": UNIQUE}}),
        (RESPOND, "input", [HI] * 200),
    ],
)
def test_a_value_out_of_range_gives_its_field_as_param(server, path, field, value):
    status, reply = ask(server.port, path, GOOD[path] | {field: value})
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "GPU-E122", field)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"input": NaN}', pytest.param(b"[" * 9999, id="deep")])
def test_a_body_must_be_a_json_object(server, body):
    status, reply = ask(server.port, EMBED, body)
    assert status == 400 and "JSON" in reply["error"]["message"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type", ""]), inner)
    ),
    max_leaves=3,
)
BODIES = {
    TEXT: CompletionBody,
    CHAT: ChatBody,
    RESPOND: ResponsesBody,
    EMBED: EmbeddingBody,
    RERANK: RerankBody,
    TOKENIZE: TokenizeBody,
    DETOKENIZE: DetokenizeBody,
}


@pytest.mark.parametrize(("path", "kind"), BODIES.items())
@hypothesis_settings(max_examples=12, suppress_health_check=[HealthCheck.too_slow])
@given(data=st.data())
def test_no_value_of_a_field_is_the_servers_fault(server, path, kind, data):
    for field in sorted(kind.model_fields.keys() - {"stream", "n", "max_tokens"}):
        status, reply = ask(server.port, path, GOOD[path] | {field: data.draw(VALUES)})
        assert status in (200, 400, 404), reply


def test_unknown_routes_list_the_known(server):
    status, reply = ask(server.port, "/chat/completions", {})
    assert status == 404 and "POST /v1/chat/completions" in reply["error"]["message"]
    assert ask(server.port, EMBED)[0] == 405


def test_a_large_body_is_refused_before_it_is_sent(start):
    port = start(max_body="1KiB")
    assert ask(port, EMBED, b"", **{"Content-Length": str(10**12)})[0] == 413
    assert ask(port, EMBED, iter([b" " * 600] * 2))[0] == 413  # chunked, so of no stated length
    assert ask(port, EMBED, json.dumps(GOOD[EMBED]).ljust(1024))[0] == 200


def test_a_body_that_never_comes_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.01)
    assert ask(server.port, EMBED, b"{", **{"Content-Length": "9"})[0] == 408
    assert metric(server.port, "gpucore_queued") == 0


def test_a_client_that_stops_reading_gives_up_its_places(start, hold, monkeypatch):
    def gave_up():
        gate.allow(1)  # a pass at a time, or the whole reply could be ready for a single write
        return metric(port, f'gpucore_requests_total{{route="{TEXT}",status="499"}}')

    monkeypatch.setattr(exchange, "SEND_SECONDS", 0.05)
    monkeypatch.setattr(choices, "event", lambda _: bytes(1 << 20))  # soon more than the sockets hold
    port, gate = start(), hold()
    with connect(port) as connection:
        send(connection, TEXT, {"prompt": "a", "n": 4, "max_tokens": 500, "ignore_eos": True, "stream": True})
        until(gave_up)
        assert metric(port, "gpucore_queued") == metric(port, "gpucore_sequences") == 0


def test_a_full_queue_refuses_at_once_and_only_for_its_model(start, hold):
    port, gate = start(max_queue=3), hold()
    with connect(port) as first:
        send(first, TEXT, GOOD[TEXT] | {"n": 2})
        until(lambda: metric(port, "gpucore_queued") == 2)
        status, reply = ask(port, TEXT, GOOD[TEXT] | {"n": 2})
        assert (status, reply["error"]["code"], reply["error"]["type"]) == (429, "GPU-E106", "rate_limit_error")
        assert ask(port, EMBED, GOOD[EMBED])[0] == 200
        gate.open()
        assert first.getresponse().status == 200
    assert ask(port, TEXT, GOOD[TEXT] | {"n": 3})[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_pages_are_refused(server, headers, status):
    assert ask(server.port, EMBED, GOOD[EMBED], **headers)[0] == ask(server.port, "/health", **headers)[0] == status


def test_named_hosts_and_origins_are_let_in(start):
    port = start(allow_hosts="Proxy.example", allow_origins=["https://page.example/"], api_key="k")
    page = {"Host": "proxy.example", "Origin": "https://page.example"}
    assert ask(port, EMBED, GOOD[EMBED], Authorization="Bearer k", **page)[0] == 200
    assert ask(port, EMBED, GOOD[EMBED], Authorization="Bearer k", Origin="https://other.example")[0] == 403
    with connect(port) as connection:
        connection.request("OPTIONS", EMBED, headers=page | {"Access-Control-Request-Method": "POST"})
        assert connection.getresponse().getheader("Access-Control-Allow-Origin") == "https://page.example"
    with connect(port) as connection:
        send(connection, TEXT, GOOD[TEXT] | {"stream": True}, Authorization="Bearer k", **page)
        headers = connection.getresponse().headers
    assert (headers["Access-Control-Allow-Origin"], headers.get_content_type()) == (page["Origin"], "text/event-stream")


def test_a_key_guards_all_but_the_status(start):
    port = start(api_key="secret")
    for wrong in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret"):
        assert {ask(port, path, Authorization=wrong)[0] for path in ("/v1/models", "/metrics", EMBED)} == {401}
    assert ask(port, EMBED, GOOD[EMBED], Authorization="bearer secret")[0] == 200
    assert ask(port, "/health") == (200, {"status": "ok"})
    assert "devices" in ask(port, "/health", Authorization="Bearer secret")[1]


def test_metrics_count_those_turned_away(start):
    port, key = start(api_key="k"), {"Authorization": "Bearer k"}
    assert [ask(port, path)[0] for path in (EMBED, "/metrics", "/made-up")] == [401] * 3
    assert ask(port, CHAT, GOOD[CHAT], Origin="https://page.example", **key)[0] == 403
    for route, status, count in [(EMBED, 401, 1), ("other", 401, 2), (CHAT, 403, 1)]:
        assert metric(port, f'gpucore_requests_total{{route="{route}",status="{status}"}}', **key) == count
    assert metric(port, "gpucore_requests_total", **key) == metric(port, "gpucore_errors_total", **key) == 4


@pytest.mark.parametrize(("hosts", "refused"), [((), False), (["ours.example"], True)])
def test_a_public_server_takes_any_name_unless_it_has_a_list(hosts, refused):
    guard = Guard(Settings(api_key="k", allow_hosts=hosts), public=True)
    assert bool(guard.refusal("/v1/models", {"host": "any.example", "authorization": "Bearer k"})) == refused


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": "::"}, "needs an API key"),
        ({"api_key": ""}, "printable ASCII"),
        ({"allow_origins": "*"}, "an origin reads"),
        ({"allow_hosts": "proxy.example:80"}, "no port"),
        ({"max_queue": 0}, "max_queue must be"),
        ({"max_que": 1}, "did you mean 'max_queue'"),
    ],
)
def test_bad_settings_open_no_socket(settings, words, monkeypatch):
    only_lookups = SimpleNamespace(**{name: value for name, value in vars(socket).items() if name != "socket"})
    monkeypatch.setattr("gpucore.serve.server.socket", only_lookups)
    with pytest.raises(gpucore.InvalidArgument, match=words):
        Server(**settings)


def test_an_address_as_windows_gives_it(llm, monkeypatch):
    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        """Windows gives back the type that it was asked for, even none, and may leave the protocol out."""
        return [(socket.AF_INET, type, 0, "", (host, port))]

    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", getaddrinfo)
        server = Server(port=0)
    with server.running(llm):
        assert ask(server.port, TEXT, GOOD[TEXT])[0] == 200


@pytest.mark.parametrize("name", ["port", "url", "settings", "models", "api_key"])
def test_a_server_refuses_assignments(server, name):
    with pytest.raises(AttributeError, match=name):
        setattr(server, name, None)
    assert server.models == ("tiny", "bert", "ranker")


def test_a_port_in_use_is_named(server):
    with pytest.raises(gpucore.InvalidArgument, match=f"cannot listen on port {server.port}"):
        Server(port=server.port)


def test_a_simulated_device_is_refused(encoder_path, mock):
    with pytest.raises(gpucore.MockDevice):
        Server(port=0).run(embedder=Embedder.load(encoder_path, mock))
