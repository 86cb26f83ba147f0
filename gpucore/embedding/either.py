"""Loading a model without knowing whether it embeds or reranks."""

from typing import Any

from gpucore.core.device import Device
from gpucore.embedding.description import is_reranker
from gpucore.embedding.embedder import Embedder
from gpucore.embedding.reranker import Reranker
from gpucore.formats.files import PathLike
from gpucore.formats.sources import EMBEDDERS, RERANKERS, open_model


def load_either(
    model: PathLike, device: Device | str | None = None, *, revision: str | None = None, **options: Any
) -> Embedder | Reranker:
    """A `Reranker` if the files are a cross-encoder's, and else an `Embedder`. The arguments are those of `load`."""
    kind = Reranker if is_reranker(open_model(model, revision, [EMBEDDERS, RERANKERS])) else Embedder
    return kind.load(model, device, revision=revision, **options)
