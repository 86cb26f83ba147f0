"""Telling a checkpoint that was made for another job. Its encoder would run, and give vectors that mean little."""

import re
from collections.abc import Iterable

from gpucore.core.errors import UnsupportedModel
from gpucore.formats.files import Folder

SCORER = "a reranker or classifier; run it with gpucore.embedding.Reranker"
_TAGGER = "a token tagger; run it with transformers' token-classification pipeline"
_READER = "a question-answering model; run it with transformers' AutoModelForQuestionAnswering"
WRITER = "a text generator; run it with gpucore.llm.LLM or transformers"
_SPARSE = "a sparse encoder; run it with sentence-transformers' SparseEncoder"
_COLBERT = (
    "a ColBERT-style encoder, with a vector for each token; run it with sentence-transformers' MultiVectorEncoder"
)

_MODEL_TYPES = {"CrossEncoder": SCORER, "SparseEncoder": _SPARSE, "ColBERT": _COLBERT, "MultiVectorEncoder": _COLBERT}
_MODULES = {r"cross_encoder": SCORER, r"Splade|Sparse|MLMTransformer": _SPARSE, r"^pylate\.|multi_vector": _COLBERT}
_ENCODERS = {r"(?i)colbert": _COLBERT, r"(?i)splade|sparse": _SPARSE}
_HEADS = {
    r"SequenceClassification|MultipleChoice|NextSentencePrediction": SCORER,
    r"TokenClassification": _TAGGER,
    r"QuestionAnswering": _READER,
    r"CausalLM|LMHeadModel|ConditionalGeneration": WRITER,
}
_HEAD_TENSORS = {
    r"^(classifier|score)\.|^cls\.(output\.)?weight$": SCORER,  # the second is GGUF's
    r"^qa_outputs\.": _READER,
    r"^linear\.weight$": _COLBERT,
}


def refuse_model_type(folder: Folder, model_type: str, scoring: bool) -> None:
    """`model_type` is that of sentence-transformers, or empty if the folder has none."""
    if scoring and model_type not in ("", "CrossEncoder"):
        raise no_classifier(folder, f"has the model_type {model_type}")
    if not scoring and model_type not in ("", "SentenceTransformer"):
        _refuse(folder, "the model_type", [model_type], _MODEL_TYPES | {"": "no SentenceTransformer"})


def is_classifier(architectures: list[object]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in architectures)


def expect_classifier(folder: Folder, architectures: list[object]) -> None:
    """sentence-transformers would give any other model a head with random weights."""
    if architectures and not is_classifier(architectures):
        raise no_classifier(folder, f"has the architecture {architectures[0]}")


def no_classifier(origin: object, sign: str = "has no classifier") -> UnsupportedModel:
    return UnsupportedModel(
        f"{origin} {sign}, so it is no cross-encoder that gpucore runs. Load an embedding model with "
        "gpucore.embedding.Embedder; to rerank, use a model such as cross-encoder/ms-marco-MiniLM-L6-v2"
    )


def refuse_modules(folder: Folder, types: Iterable[str]) -> None:
    _refuse(folder, "the module", types, _MODULES)


def refuse_architecture(folder: Folder, architectures: Iterable[object], bare: bool) -> None:
    """A modules.json that pools an encoder says that it is meant for embedding, whatever head it was saved with."""
    _refuse(folder, "the architecture", map(str, architectures), _ENCODERS | _HEADS if bare else _ENCODERS)


def refuse_task_head(origin: str, tensors: Iterable[str]) -> None:
    _refuse(origin, "the tensor", tensors, _HEAD_TENSORS)


def _refuse(origin: Folder | str, what: str, names: Iterable[str], jobs: dict[str, str]) -> None:
    for name in names:
        for pattern, job in jobs.items():
            if re.search(pattern, name):
                raise UnsupportedModel(
                    f"{origin} has {what} {name}, so it is {job}. "
                    "To embed texts, use an embedding model such as sentence-transformers/all-MiniLM-L6-v2"
                )
