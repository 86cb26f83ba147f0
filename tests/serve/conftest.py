import contextlib
import threading

import pytest

from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.llm.scheduler import Scheduler
from gpucore.llm.steering import Guide
from gpucore.serve import Server
from support.chat_templates import SMALL
from support.encoder_models import make_reranker, write_model
from support.gguf_models import write_random
from support.serving import openai_client


@pytest.fixture(scope="session")
def gguf_path(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("llm") / "tiny.gguf", "llama", max_position_embeddings=8192)


@pytest.fixture(scope="session")
def encoder_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("encoder") / "bert")


@pytest.fixture(scope="session")
def reranker_path(tmp_path_factory):
    return make_reranker(write_model(tmp_path_factory.mktemp("reranker") / "ranker"))


@pytest.fixture(scope="module")
def llm(gguf_path):
    with LLM.load(gguf_path, "cpu", context=512) as llm:
        yield llm


@pytest.fixture(scope="module")
def embedder(encoder_path):
    with Embedder.load(encoder_path, "cpu") as embedder:
        yield embedder


@pytest.fixture(scope="module")
def reranker(reranker_path):
    with Reranker.load(reranker_path, "cpu") as reranker:
        yield reranker


@pytest.fixture(scope="module")
def server(llm, embedder, reranker):
    with Server(port=0).running(llm, embedder, reranker=reranker) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    pytest.importorskip("openai")
    with openai_client(server) as client:
        yield client


@pytest.fixture
def template(llm, monkeypatch):
    """Gives the model one of the small templates, with tools and reasoning."""
    monkeypatch.setattr(llm.tokenizer, "chat_template", SMALL["hermes"])


@pytest.fixture
def says(llm, template, monkeypatch):
    """Makes the model reply with a text, and end its turn."""
    real = Guide.of

    def says(text):
        ids = [*llm.tokenizer.encode(text), min(llm.tokenizer.end_ids)]
        monkeypatch.setattr(Guide, "of", lambda options, _: real(options, Dictation(ids)))

    return says


class Dictation:
    """A constraint that allows one reply."""

    def __init__(self, ids):
        self._ids, self._given = ids, 0

    def write_mask(self, out):
        word, bit = divmod(self._ids[min(self._given, len(self._ids) - 1)], 32)
        out[:] = 0
        out[word] = 1 << bit

    def advance(self, token):
        self._given += 1

    def reset(self):
        self._given = 0

    def rollback(self, count):
        self._given -= count


@pytest.fixture
def start(llm, embedder):
    """Starts a server with settings of its own, and gives its port."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Server(port=0, **settings).running(llm, embedder)).port


class Gate:
    """Lets a method run only so many more times, until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self._turns, method = [], threading.Semaphore(0), getattr(owner, name)
        self._open = False

        def gated(*args, **named):
            self.calls.append(args)
            self._turns.acquire()
            if self._open:
                self.allow(1)
            return method(*args, **named)

        monkeypatch.setattr(owner, name, gated)

    def allow(self, count):
        self._turns.release(count)

    def open(self):
        self._open = True
        self.allow(1)


@pytest.fixture
def hold(monkeypatch, start):
    """Puts a Gate before the language model's passes, or before another method. They open before servers stop."""
    gates = []

    def hold(owner=Scheduler, name="advance"):
        gates.append(Gate(monkeypatch, owner, name))
        return gates[-1]

    yield hold
    for gate in gates:
        gate.open()
