"""What a file in `families/` defines, and how those files are found."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from gpucore.core.errors import UnsupportedModel
from gpucore.models import families
from gpucore.models.config import Config
from gpucore.models.model import Model
from gpucore.models.names import DECODER_TENSORS, KEYS


@attrs.frozen(kw_only=True, eq=False)
class Family:
    """A kind of model. `build` names settings and tensors as GGUF does; a name that is not translated is kept."""

    build: Callable[[Config], Model]
    causal: bool = True  # a decoder, for `LLM`; or else an encoder, for `Embedder`
    harmless: tuple[str, ...] = ()  # glob patterns for more keys that may go unread, as either format spells them

    # In a GGUF file.
    architecture: str | None = None  # its general.architecture, if that is not another family's
    gguf_defaults: Mapping[str, Any] = attrs.Factory(dict)  # for the keys that older converters left out

    # In a Hugging Face folder.
    model_type: str
    wrappers: tuple[str, ...] = ()  # the types of multimodal models that have this one as their text_config
    keys: Mapping[str, str | Sequence[str]] = KEYS  # what config.json calls each setting, or may
    defaults: Mapping[str, Any] = attrs.Factory(dict)  # what transformers takes for a key that is left out
    fixed: Mapping[str, Any] = attrs.Factory(dict)  # and what it takes whatever config.json says
    tensors: Mapping[str, str] = DECODER_TENSORS  # what each part of a tensor's name is called, between its dots
    prefix: str = r"(model\.|language_model\.)+"  # the pattern of what may come before a tensor's name
    quantizations: tuple[str, ...] = ()  # each quant_method whose tensors it declares
    own_code: bool = False  # whether config.json may name code in the repository, which is never run
    tokenizer: str = ""  # an encoder's class in transformers, unless its files name another


def find_family(origin: str, key: Literal["architecture", "model_type"], name: str, *, causal: bool) -> Family:
    """The family with that name in GGUF, or in transformers. `causal` asks for a decoder, or else an encoder."""
    named = [family for family in all_families() if getattr(family, key) == name]
    if fitting := [family for family in named if family.causal == causal]:
        return fitting[-1]
    if named:
        kind, loader = ("an encoder", "embedding.Embedder") if causal else ("a decoder", "llm.LLM")
        raise UnsupportedModel(f"{origin} has {key} {name!r}, so it is {kind}; load it with gpucore.{loader}")
    known = {getattr(family, key) for family in all_families() if family.causal == causal} - {None}
    raise UnsupportedModel(f"{origin} has {key} {name!r}; gpucore runs {', '.join(sorted(known))}")


def all_families() -> Iterator[Family]:
    for found in pkgutil.iter_modules(families.__path__):
        module = importlib.import_module(f"{families.__name__}.{found.name}")
        yield from (value for value in vars(module).values() if isinstance(value, Family))
