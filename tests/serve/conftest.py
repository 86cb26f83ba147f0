import contextlib
import threading

import pytest

from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.llm.scheduler import Scheduler
from gpucore.serve import Server
from support.encoder_models import write_model
from support.gguf_models import write_random


@pytest.fixture(scope="session")
def gguf_path(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("llm") / "tiny.gguf", "llama", max_position_embeddings=8192)


@pytest.fixture(scope="session")
def encoder_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("encoder") / "bert")


@pytest.fixture(scope="module")
def llm(gguf_path):
    with LLM.load(gguf_path, "cpu", context=512) as llm:
        yield llm


@pytest.fixture(scope="module")
def embedder(encoder_path):
    with Embedder.load(encoder_path, "cpu") as embedder:
        yield embedder


@pytest.fixture(scope="module")
def server(llm, embedder):
    with Server(port=0).running(llm, embedder) as server:
        yield server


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
