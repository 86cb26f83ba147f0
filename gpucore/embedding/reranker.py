"""`Reranker`: a query and documents in, a score for each document out."""

from collections.abc import Callable, Iterable

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.embedding.description import describe_reranker
from gpucore.embedding.loaded import LoadedEncoder
from gpucore.embedding.pairs import PairTokenizer
from gpucore.embedding.tokens import in_runs
from gpucore.formats.encoder import check_text
from gpucore.formats.sources import RERANKERS
from gpucore.formats.text_lists import check_texts

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    "identity": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),  # which cannot overflow
    "tanh": np.tanh,
}


@attrs.frozen(eq=False)
class Scores:
    """What `Reranker.score_pairs` gives. Each field has an entry for each pair, in the order given."""

    scores: Array  # float32 [pairs], or [pairs, labels] if the model has several
    tokens: Array  # how many the model saw, with the special ones
    truncated: Array  # whether the pair was cut to the model's limit


@attrs.frozen
class Ranked:
    """A document as `Reranker.rank` gives it, with its score and its place among those that were given."""

    index: int
    score: float
    text: str


class Reranker(LoadedEncoder[PairTokenizer]):
    """A cross-encoder, warm on one device. Threads may share it; their calls take turns, a piece at a time."""

    _describe = staticmethod(describe_reranker)
    _usual_owner = RERANKERS

    def score(
        self, query: str, documents: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> Array:
        """float32 [documents] in the order given, or one number for a single string. Higher is more relevant.

        These are the values of `CrossEncoder.predict`. A model with several labels gives a row for each document.
        A prompt is chosen as for `Embedder.encode`, and goes before the query.
        """
        query, texts = check_text(query, "the query"), check_texts(documents, "document")
        scores = self._score([(query, text) for text in texts], self._prompt(prompt, prompt_name)).scores
        return scores[0] if isinstance(documents, str) else scores

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Ranked]:
        """The documents, or the best `top_k`, from the most relevant down. Ties keep their order."""
        if self.labels != 1:
            raise InvalidArgument(f"{self.name} gives {self.labels} scores for a pair, so use `score` and choose one")
        if not (top_k is None or (isinstance(top_k, int | np.integer) and top_k >= 0)):
            raise InvalidArgument(f"top_k must be a whole number from 0 up, not {top_k!r}")
        texts = check_texts(documents, "document")
        scores = self.score(query, texts, prompt=prompt, prompt_name=prompt_name)
        order = np.argsort(-scores, kind="stable")[:top_k].tolist()
        return [Ranked(index, float(scores[index]), texts[index]) for index in order]

    def score_pairs(
        self,
        queries: Iterable[str],
        documents: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Scores:
        """Each query with the document at its place, with token counts too. `progress` gets each batch's size."""
        queries, documents = check_texts(queries, "query"), check_texts(documents, "document")
        if len(queries) != len(documents):
            raise InvalidArgument(f"each document needs its query, but there are {len(documents)} and {len(queries)}")
        return self._score(list(zip(queries, documents, strict=True)), self._prompt(prompt, prompt_name), progress)

    @property
    def labels(self) -> int:
        """How many scores a pair gets: one, unless the model is a classifier."""
        return self._description.dimensions

    def __repr__(self) -> str:
        return f"<Reranker {self.name}, {self.dtype} on {self.device.id}>"

    def _score(
        self, pairs: list[tuple[str, str]], prompt: str, progress: Callable[[int], object] | None = None
    ) -> Scores:
        runs = in_runs(self._tokenizer.for_one_call(prompt), pairs, lambda pair: len(pair[1]))
        logits, tokens, truncated = self._run(runs, (len(pairs), self.labels), progress)
        scores = _ACTIVATIONS[self._description.score_activation](logits)
        return Scores(scores[:, 0] if self.labels == 1 else scores, tokens, truncated)

    def _open_tokenizer(self) -> PairTokenizer:
        return PairTokenizer(self._description)

    def _warm(self, texts: list[str]) -> None:
        self.score("", texts)
