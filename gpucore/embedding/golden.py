"""Golden vectors: what a model should give for some texts, and making them from the ops' NumPy definitions."""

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
from gpucore.embedding.embedder import Embedder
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


def reference(model: PathLike, texts: Sequence[str], revision: str | None = None) -> Array:
    """Run the model on a device that no backend or kernel serves, which leaves only the definitions."""
    memory = psutil.virtual_memory().total
    device = HostDevice(DeviceInfo(backend="numpy", name="NumPy", memory=memory, features=[Feature.HOST_VIEW]))
    with Embedder.load(model, device, revision=revision) as embedder:
        vectors = embedder.encode(texts)
    device.release_cached()
    return vectors


@attrs.frozen(eq=False)
class Golden:
    """On disk it is JSON: {"texts": [...], "vectors": [[...], ...]}."""

    texts: tuple[str, ...]
    vectors: Array

    @classmethod
    def compute(cls, model: PathLike, *, revision: str | None = None) -> Self:
        return cls(TEXTS, reference(model, TEXTS, revision))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        match read_json(as_path(path)):
            case {"texts": [_, *_] as texts, "vectors": list(rows)} if all(isinstance(text, str) for text in texts):
                try:
                    with np.errstate(over="ignore"):
                        vectors = np.array(rows, np.float32)
                except (TypeError, ValueError, OverflowError) as error:
                    raise FileFormat(f"the vectors in {path} are not rows of numbers of one width") from error
            case _:
                raise FileFormat(
                    f"{path} is no golden file; make one with `gpucore validate MODEL --write-golden FILE`"
                )
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise FileFormat(f"{path} must have one vector of finite numbers for each of its {len(texts)} texts")
        return cls(tuple(texts), vectors)

    def write(self, path: PathLike) -> None:
        with replacing(path) as file:
            file.write(json.dumps({"texts": self.texts, "vectors": self.vectors.tolist()}).encode() + b"\n")
