"""What a model should give for some texts, and making that from the ops' NumPy definitions."""

import json
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
import psutil

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat
from gpucore.core.features import Feature
from gpucore.core.files import as_path, replacing
from gpucore.core.host import HostDevice
from gpucore.core.info import DeviceInfo
from gpucore.embedding.either import load_either
from gpucore.embedding.embedder import Embedder
from gpucore.embedding.reranker import Reranker
from gpucore.formats.files import PathLike, read_json


def _story(sentences: int) -> str:
    """A text that changes subject as it goes, so that cutting it in the wrong place shows."""
    subjects = ("the harbour", "a violin", "our garden", "the election", "this glacier", "her theorem", "the bakery")
    return " ".join(f"On day {day} we spoke of {subjects[day // 6 % 7]}." for day in range(sentences))


TEXTS = (
    "",
    "Hello",
    "How do I pick a compute backend at run time?",
    "The recipe calls for two eggs, 250 g of flour and a pinch of salt.",
    "Größe, café, naïve; Привет, мир! 東京は日本の首都です。 🙂👍",
    "def area(r):\n\treturn 3.14159 * r ** 2",
    _story(20),
    _story(100),
)
QUERY = "What did we speak of on day 7?"  # that a reranker scores the texts for


def outputs(model: Embedder | Reranker, texts: Sequence[str], query: str = QUERY) -> Array:
    """A row for each text: its vector, or its scores for the query."""
    return model.encode(texts) if isinstance(model, Embedder) else model.score(query, texts).reshape(len(texts), -1)


def reference(model: PathLike, texts: Sequence[str], revision: str | None = None) -> Array:
    return Golden.compute(model, revision=revision, texts=texts).vectors


@attrs.frozen(eq=False)
class Golden:
    """Some texts with the vectors or scores that a model should give them, for `validate` to compare with.

    On disk it is JSON: {"texts": [...], "vectors": [[...], ...]}, or {"query": ..., "texts": ..., "scores": ...}.
    """

    texts: tuple[str, ...]
    vectors: Array  # or for a reranker, a row of scores for each text
    query: str | None = None  # a reranker's

    @classmethod
    def compute(cls, model: PathLike, *, revision: str | None = None, texts: Sequence[str] = TEXTS) -> Self:
        """Run the model on a device that no backend or kernel serves, which leaves only the definitions."""
        memory = psutil.virtual_memory().total
        device = HostDevice(DeviceInfo(backend="numpy", name="NumPy", memory=memory, features=[Feature.HOST_VIEW]))
        with load_either(model, device, revision=revision) as loaded:
            golden = cls(tuple(texts), outputs(loaded, texts), QUERY if isinstance(loaded, Reranker) else None)
        device.release_cached()
        return golden

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file from `write`, or from `gpucore validate --write-golden`."""
        query: str | None
        match read_json(as_path(path)):
            case {"texts": [_, *_] as texts, "vectors": list(rows)} if _are_texts(texts):
                query, what = None, "vector"
            case {"query": str(query), "texts": [_, *_] as texts, "scores": list(scores)} if _are_texts(texts):
                rows, what = [row if isinstance(row, list) else [row] for row in scores], "score"
            case _:
                raise FileFormat(
                    f"{path} is no golden file; make one with `gpucore validate MODEL --write-golden FILE`"
                )
        try:
            with np.errstate(over="ignore"):
                vectors = np.array(rows, np.float32)
        except (TypeError, ValueError, OverflowError) as error:
            raise FileFormat(f"the {what}s in {path} are not rows of numbers of one width") from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise FileFormat(f"{path} must have one {what} of finite numbers for each of its {len(texts)} texts")
        return cls(tuple(texts), vectors, query)

    def write(self, path: PathLike) -> None:
        """Save it as JSON. An existing file is replaced only once the new one is whole."""
        rows = self.vectors.tolist()
        results = {"vectors": rows} if self.query is None else {"query": self.query, "scores": rows}
        with replacing(path) as file:
            file.write(json.dumps({"texts": self.texts, **results}).encode() + b"\n")


def _are_texts(items: Sequence[object]) -> bool:
    return all(isinstance(item, str) for item in items)
