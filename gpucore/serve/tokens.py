"""/tokenize and /detokenize, with the fields of both llama.cpp's server and vLLM's."""

import asyncio
from typing import Any

from pydantic import Field

from gpucore.llm import Tokenizer
from gpucore.serve.chat_body import ChatBody
from gpucore.serve.completions import CompletionService, blaming
from gpucore.serve.exchange import Exchange
from gpucore.serve.fields import Body, Many, invalid
from gpucore.serve.wire import Json


class TokenizeBody(Body):
    content: str | None = None  # llama.cpp's name, which gets no BOS by default
    prompt: str | None = None  # vLLM's, which gets one, as in /v1/completions
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Many[int] = Field(description="a list of token ids")


class TokenRoutes:
    def __init__(self, service: CompletionService) -> None:
        self._service, self._tokenizer = service, service.model.tokenizer

    async def tokenize(self, given: dict[str, Any], exchange: Exchange) -> None:
        service, tokens = self._service, list[Any]()
        if "messages" in given:
            with blaming("messages"):
                tokens += (await asyncio.to_thread(service.renderer(service.parse(ChatBody, given)))).ids
        else:
            tokens += await self._of_text(service.parse(TokenizeBody, given))
        await exchange.respond(Json({"tokens": tokens, "count": len(tokens), "max_model_len": service.model.context}))

    async def detokenize(self, given: dict[str, Any], exchange: Exchange) -> None:
        body = self._service.parse(DetokenizeBody, given)
        self._service.check_length("tokens", len(body.tokens))
        with blaming("tokens"):
            text = await asyncio.to_thread(self._tokenizer.decode, body.tokens)
        await exchange.respond(Json({"content": text, "prompt": text}))

    async def _of_text(self, body: TokenizeBody) -> list[Any]:
        def encode() -> list[Any]:
            ids = self._tokenizer.encode(text, add_special, body.parse_special)
            return _with_pieces(self._tokenizer, ids) if body.with_pieces else ids

        if (body.content is None) == (body.prompt is None):
            raise invalid("content", "give one of content, prompt and messages")
        field, text = "content" if body.prompt is None else "prompt", body.content or body.prompt or ""
        flags = body.add_special, body.add_special_tokens, field == "prompt"
        add_special = next(flag for flag in flags if flag is not None)
        self._service.check_length(field, len(text))
        return await asyncio.to_thread(encode)


def _with_pieces(tokenizer: Tokenizer, ids: list[int]) -> list[dict[str, Any]]:
    """A piece that is not whole characters is a list of its bytes."""

    def piece(data: bytes) -> str | list[int]:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)

    bytes_of = tokenizer.stream().bytes_of
    return [{"id": id, "piece": piece(bytes_of(id))} for id in ids]
