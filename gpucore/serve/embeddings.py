"""/v1/embeddings."""

import base64
from collections.abc import Callable
from typing import Any, Literal

import pydantic
from pydantic import Field

from gpucore.embedding import Embedder
from gpucore.serve.batching import BatchingService, Rows
from gpucore.serve.exchange import Exchange
from gpucore.serve.fields import Body, Some, check_count, invalid, length
from gpucore.serve.wire import Json


class EmbeddingBody(Body):
    input: str | Some[str] = Field(description="a text, or a list of one or more texts")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _only_texts(cls, texts: Any, info: pydantic.ValidationInfo) -> Any:
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            cause = "input must be texts, not token ids, which come from another model's tokenizer"
            raise invalid("input", f"{cause}; in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False")
        check_count(length(texts), "texts", info)
        return texts


class EmbeddingService(BatchingService[Embedder, str]):
    def warm(self) -> None:
        """Loading has run single texts. A batch may take other kernels."""
        self.model.embed(["warm " * 40] * self.warm_batch)

    def compute(self, inputs: list[str], progress: Callable[[int], None]) -> Rows:
        result = self.model.embed(inputs, progress=progress)
        return Rows(result.vectors, result.tokens, result.truncated)

    async def answer(self, given: dict[str, Any], exchange: Exchange) -> None:
        body, model = self.parse(EmbeddingBody, given), self.model
        if body.dimensions is not None and not 0 < body.dimensions <= model.dimensions:
            raise invalid("dimensions", f"dimensions must be from 1 to {model.dimensions}, not {body.dimensions}")
        texts = [body.input] if isinstance(body.input, str) else body.input
        result = await self.submit(self.bounded(texts, body.truncate, "input", "text"))
        self.check_uncut(result, body.truncate, "input", "text")

        vectors = result.values if body.dimensions is None else model.shorten(result.values, body.dimensions)
        packed = body.encoding_format == "base64"
        rows = [base64.b64encode(row.data).decode() for row in vectors.astype("<f4")] if packed else vectors
        listed = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = self.count(result, "embedded")
        await exchange.respond(Json({"object": "list", "model": self.name, "data": listed, "usage": usage}))
