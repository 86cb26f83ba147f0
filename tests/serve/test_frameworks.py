"""LangChain, LlamaIndex and OpenAI's client, as their manuals use them, with a real model."""

import importlib.util
import json
import os

import pydantic
import pytest

from gpucore.llm import LLM
from gpucore.serve import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

MODEL = "granite"
SENTENCE = "Ada is 36 years old."
EXTRACT = f'Give the person as JSON with the keys "name" and "age": {SENTENCE}'
WEATHER = "What is the weather in Oslo?"


class Person(pydantic.BaseModel):
    """A person who is named in a text."""

    name: str
    age: int


class Place(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


ADA = Person(name="Ada", age=36)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and sunny in {city}."


@pytest.fixture(scope="module")
def server(embedder):
    model = os.environ.get("GRANITE", "ibm-granite/granite-3.1-1b-a400m-instruct")
    with LLM.load(model, context=2048) as llm, Server(port=0, aliases=MODEL).running(llm, embedder) as server:
        yield server


@pytest.fixture(autouse=True)
def only_our_server(server, monkeypatch):
    """No proxy, no tracing, and no download of a tokenizer's files."""

    def download(*_, **__):
        pytest.fail("a client tried to download something")

    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.delenv("OPENAI_PROXY", raising=False)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    for module, function in (("tiktoken.load", "read_file"), ("nltk", "download")):
        if importlib.util.find_spec(module.partition(".")[0]):
            monkeypatch.setattr(f"{module}.{function}", download)


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def langchain_model(server, request):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 100, "use_responses_api": request.param}
    return chat(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, **asked)


@pytest.fixture
def llama_index_model(server):
    like = pytest.importorskip("llama_index.llms.openai_like").OpenAILike
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 100, "is_chat_model": True}
    return like(api_base=f"{server.url}/v1", api_key="unused", max_retries=0, is_function_calling_model=True, **asked)


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(langchain_model, method):
    assert langchain_model.with_structured_output(Person, method=method).invoke(EXTRACT) == ADA


def test_langchains_agent(langchain_model):
    agent = pytest.importorskip("langchain.agents").create_agent(langchain_model, [get_weather])
    _, call, result, answer = agent.invoke({"messages": [{"role": "user", "content": WEATHER}]})["messages"]
    assert (call.tool_calls[0]["args"], result.content) == ({"city": "Oslo"}, get_weather("Oslo"))
    assert "17" in answer.text


def test_langchain_joins_a_streamed_call(langchain_model):
    first, *rest = langchain_model.bind_tools([get_weather]).stream(WEATHER)
    assert [(call["name"], call["args"]) for call in sum(rest, first).tool_calls] == [("get_weather", {"city": "Oslo"})]


def test_langchains_embeddings(server, embedder):
    embeddings = pytest.importorskip("langchain_openai").OpenAIEmbeddings
    ours = embeddings(model="bert", base_url=f"{server.url}/v1", api_key="unused", check_embedding_ctx_length=False)
    assert ours.embed_query("one") == pytest.approx(embedder.encode("one").tolist(), abs=1e-6)


def test_llama_index_chats(llama_index_model):
    from llama_index.core.llms import ChatMessage

    messages = [ChatMessage(role="user", content="What is the capital of France? Answer in one word.")]
    text = llama_index_model.chat(messages).message.content
    assert "Paris" in text and "".join(each.delta for each in llama_index_model.stream_chat(messages)) == text


def test_llama_index_calls_a_function(llama_index_model):
    from llama_index.core.tools import FunctionTool

    reply = llama_index_model.predict_and_call([FunctionTool.from_defaults(get_weather)], WEATHER)
    assert reply.response == get_weather("Oslo")


def test_openais_parse_and_stream(client):
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 100, "response_format": Person}
    asked["messages"] = [{"role": "user", "content": EXTRACT}]
    assert client.chat.completions.parse(**asked).choices[0].message.parsed == ADA
    with client.chat.completions.stream(**asked) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [ADA]


def test_openais_responses(client):
    asked = {"model": MODEL, "temperature": 0, "max_output_tokens": 100}
    assert client.responses.parse(input=EXTRACT, text_format=Person, **asked).output_parsed == ADA

    tool = {"type": "function", "name": "get_weather", "description": Place.__doc__}
    asked["tools"] = [tool | {"parameters": Place.model_json_schema()}]
    with client.responses.stream(input=WEATHER, **asked) as stream:
        [call] = stream.get_final_response().output
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_weather(**json.loads(call.arguments)),
    }
    answer = client.responses.create(input=[{"role": "user", "content": WEATHER}, call, result], **asked)
    assert "17" in answer.output_text
