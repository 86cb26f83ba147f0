"""What a model is for."""

from typing import Literal, TypeAlias

from gpucore.formats.files import Folder, PathLike
from gpucore.formats.gguf import GGUF
from gpucore.formats.settings import Settings
from gpucore.formats.sources import EMBEDDERS, RERANKERS, open_model
from gpucore.models.family import all_families

Kind: TypeAlias = Literal["generator", "embedder", "reranker"]

_NO_POOLING, _RANK_POOLING = 0, 4  # values of GGUF's pooling_type
_GGUF_SCORERS = "cls.weight", "cls.output.weight"


def model_kind(model: PathLike, revision: str | None = None) -> Kind:
    """Whether a model is one for `LLM`, `Embedder` or `Reranker`, which may still refuse it.

    Only its settings are read, though a GGUF file from the hub is fetched whole.
    """
    source = open_model(model, revision, (EMBEDDERS, RERANKERS))
    return _of_gguf(source) if isinstance(source, GGUF) else _of_folder(source)


def _of_gguf(file: GGUF) -> Kind:
    name = file.get("general.architecture", str)
    pooling = file.get(f"{name}.pooling_type", int, _NO_POOLING)
    if pooling == _RANK_POOLING or any(tensor in file.tensors for tensor in _GGUF_SCORERS):
        return "reranker"
    causal = file.get(f"{name}.attention.causal", bool, not _is_encoder("architecture", name))
    return "generator" if causal and pooling == _NO_POOLING else "embedder"


def _of_folder(folder: Folder) -> Kind:
    config = Settings.read(folder, "config.json", optional=True)
    if folder.find("modules.json", rare=True):  # which sentence-transformers wrote
        general = Settings.read(folder, "config_sentence_transformers.json", rare=True)
        return "reranker" if general.take("model_type") == "CrossEncoder" else "embedder"
    classes = " ".join(map(str, config.get("architectures", list, [])))
    if "SequenceClassification" in classes:
        return "reranker"
    return (
        "embedder" if "MaskedLM" in classes or _is_encoder("model_type", config.get("model_type", str)) else "generator"
    )


def _is_encoder(key: str, name: str) -> bool:
    return {family.causal for family in all_families() if getattr(family, key) == name} == {False}
