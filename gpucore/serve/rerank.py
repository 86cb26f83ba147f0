"""/v1/rerank, as the clients of Jina, Cohere, llama.cpp and Text Embeddings Inference send it."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pydantic
from pydantic import Field

from gpucore.core.errors import UnsupportedModel
from gpucore.embedding import Reranker
from gpucore.serve.batching import BatchingService, Rows
from gpucore.serve.exchange import Exchange
from gpucore.serve.fields import Body, Some, check_count, invalid, length
from gpucore.serve.wire import Json, new_id

_DOCUMENTS = 'a list of one or more texts, or of objects such as {"text": "..."}'


class RerankBody(Body):
    idle: ClassVar = {"rank_fields": ["text"], "return_embeddings": False, "raw_scores": False}
    ignored: ClassVar = Body.ignored | {"priority"}

    query: str
    documents: Some[str] | None = Field(None, description=_DOCUMENTS)
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False
    truncate: bool | None = None

    # Text Embeddings Inference has other names, and gets its own shape of reply.
    texts: Some[str] | None = Field(None, description=_DOCUMENTS)
    return_text: bool = False

    @pydantic.field_validator("documents", "texts", mode="before")
    @classmethod
    def _as_texts(cls, documents: Any, info: pydantic.ValidationInfo) -> Any:
        check_count(length(documents), "documents", info)
        if not isinstance(documents, list):
            return documents
        return [each.get("text") if isinstance(each, dict) else each for each in documents]

    def model_post_init(self, _: Any) -> None:
        if (self.documents is None) == (self.texts is None):
            raise invalid("documents", f"documents must be {_DOCUMENTS}, unless texts takes its place")


class RerankService(BatchingService[Reranker, tuple[str, str]]):
    def warm(self) -> None:
        if (labels := self.model.labels) != 1:
            raise UnsupportedModel(f"{self.name} gives {labels} scores for a pair, so it cannot rank documents")
        self.model.score("warm", ["warm " * 40] * self.warm_batch)

    def compute(self, inputs: list[tuple[str, str]], progress: Callable[[int], None]) -> Rows:
        queries, documents = zip(*inputs, strict=True)
        result = self.model.score_pairs(queries, documents, progress=progress)
        return Rows(result.scores, result.tokens, result.truncated)

    async def answer(self, given: dict[str, Any], exchange: Exchange) -> None:
        body = self.parse(RerankBody, given)
        field, documents = "texts" if body.texts else "documents", body.texts or body.documents or []
        [query] = self.bounded([body.query], body.truncate, "query", "query")
        result = await self.submit(
            [(query, text) for text in self.bounded(documents, body.truncate, field, "document")]
        )
        self.check_uncut(result, body.truncate, field, "the query with document")

        scores, usage = result.values.tolist(), self.count(result, "reranked")
        with_texts, results = body.return_documents or body.return_text, []
        for index in np.argsort(-result.values, kind="stable")[: body.top_n].tolist():
            text = {"text": documents[index]}
            score, shown = ("score", text) if body.texts else ("relevance_score", {"document": text})
            results.append({"index": index, score: scores[index], **(shown if with_texts else {})})
        head = {"id": new_id("rerank-"), "object": "list", "model": self.name}
        await exchange.respond(Json(results if body.texts else {**head, "results": results, "usage": usage}))
