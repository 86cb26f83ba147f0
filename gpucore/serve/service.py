"""What serving any kind of model takes: its names, its queue, and the thread that runs it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from gpucore.core.errors import BudgetExceeded, MockDevice, UnsupportedModel
from gpucore.core.files import as_path
from gpucore.embedding import Embedder, Reranker
from gpucore.formats import hub_names
from gpucore.llm import LLM
from gpucore.serve.fields import Body
from gpucore.serve.metrics import Metrics
from gpucore.serve.settings import Settings
from gpucore.serve.wire import Failure

Model = TypeVar("Model", bound=LLM | Embedder | Reranker)
Asked = TypeVar("Asked", bound=Body)
Job = TypeVar("Job")

CHARACTERS_A_TOKEN = 32  # far above any real text's, so a longer one need not be tokenised to be refused


class Service(Generic[Model, Job]):
    """The event loop never waits for a device: it puts jobs in `inbox`, and `work` does them on another thread."""

    def __init__(self, model: Model, aliases: Sequence[str], settings: Settings, metrics: Metrics) -> None:
        self.devices = model.devices if isinstance(model, LLM) else (model.device,)
        if mocks := [device.id for device in self.devices if device.info.mock]:
            raise MockDevice(f"{mocks[0]} is simulated, so it cannot serve; load the model on a real device")
        self.model: Model = model
        self.settings, self.metrics = settings, metrics
        own = _public_name(model.name)
        self.ids = tuple(dict.fromkeys(aliases)) or (own,)  # as /v1/models lists them
        self.name = self.ids[0]
        self._names = {None, *self.ids, own, model.name}  # that a request may give
        self.queued = 0
        self._partial_bytes = 0  # of bodies that are still arriving
        self.inbox: SimpleQueue[Job | None] = SimpleQueue()  # None ends the thread
        metrics.queued.labels(self.name).set_function(lambda: self.queued)

    def warm(self) -> None:
        raise NotImplementedError

    def work(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self.work, name=f"gpucore-{self.name}", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.inbox.put(None)
            thread.join()

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Callable[[int], None]]:
        """Gives a function to count a body's bytes. Unfinished bodies may hold as many as a full queue could."""
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            held += count
            self._partial_bytes += count
            if self._partial_bytes > self.settings.max_queue * self.settings.max_body:
                raise Failure(429, BudgetExceeded(f"too many bodies for {self.name} are arriving; try again shortly"))

        try:
            yield hold
        finally:
            self._partial_bytes -= held

    def check_room(self, count: int) -> None:
        if self.queued + count > self.settings.max_queue:
            full = f"{self.name} has {self.queued} of its {self.settings.max_queue} places in use; try again shortly"
            raise Failure(429, BudgetExceeded(full))

    def take_slots(self, count: int, held: contextlib.ExitStack) -> None:
        """Hold slots in the queue until the stack closes."""
        self.check_room(count)
        self.queued += count
        held.callback(self._release_slots, count)

    def _release_slots(self, count: int) -> None:
        self.queued -= count

    def parse(self, kind: type[Asked], given: dict[str, Any]) -> Asked:
        body = kind.parse(given, self.settings.max_inputs)
        if body.model not in self._names:
            wrong = f"this route serves {self.name!r}, not {body.model!r}; --alias gives a model other names"
            raise Failure(404, UnsupportedModel(wrong), "model")
        return body


def _public_name(name: str) -> str:
    """Clients need not learn where a model's files are."""
    if (path := as_path(name)).exists():
        return path.absolute().name.removesuffix(".gguf")
    hub = hub_names.parse(name)  # which may have been a pasted address
    return ":".join(filter(None, (hub.repo, hub.file))) if hub else name
