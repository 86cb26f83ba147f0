"""/v1/completions and /v1/chat/completions."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from gpucore.core.errors import InvalidArgument
from gpucore.llm import LLM, Generation
from gpucore.llm.request import BadOption
from gpucore.serve.bodies import ChatBody, CompletionBody
from gpucore.serve.exchange import Exchange
from gpucore.serve.relay import Choice, Piece, relay
from gpucore.serve.replies import ChatReply, Reply, TextReply
from gpucore.serve.responses import Failure, Json, check_size, event
from gpucore.serve.service import CHARACTERS_A_TOKEN, Service

_SHORT_BODY = 1024  # bytes; tokenising so little costs less than handing it to a thread


class CompletionService(Service[LLM, Choice]):
    def warm(self) -> None:
        """Run each size of batch and prompt that may have kernels of its own."""
        llm, on_cpu = self.model, self.model.device.info.kind == "cpu"
        if llm.tokenizer.chat_template:
            with contextlib.suppress(InvalidArgument):  # a template may insist on other messages
                llm.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
        batches = [(count, 2) for count in ((1, 4) if on_cpu else (1, 2, 4, 8, 16, 24, 32, 48, 64))]
        prompts = [(1, length) for length in ((24,) if on_cpu else (24, 48, 100, 200, 600, 2100))]
        # The model keeps only its latest recordings, so the usual options go last.
        kinds: list[dict[str, Any]] = [{"temperature": 1.0, "top_p": 0.9, "logprobs": 5}, {}]
        for first, (options, (count, length)) in enumerate(itertools.product(kinds, prompts + batches)):
            ids = [(first + at) % len(llm.tokenizer) for at in range(min(length, llm.context))]
            llm.generate_batch([ids] * min(count, llm.plan.max_sequences), max_tokens=3, ignore_eos=True, **options)

    def work(self) -> None:
        relay(self.inbox)

    async def complete(self, data: bytes, exchange: Exchange) -> None:
        def encode() -> list[list[int]]:
            encoded: list[list[int]] = []
            for prompt in prompts:
                encoded.append(tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else prompt)
                if len(encoded[-1]) > self.model.context:
                    break  # `generate` will refuse it, so the rest would be wasted
            return encoded

        body, tokenizer = CompletionBody.parse(data, self.settings.max_inputs), self.model.tokenizer
        self.check_name(body)
        prompts = body.prompts
        self._admit("prompt", max(map(len, prompts)), len(prompts) * body.n, exchange)
        await self._answer("prompt", encode, len(data), TextReply(body, self.name, tokenizer), exchange)

    async def chat(self, data: bytes, exchange: Exchange) -> None:
        body, tokenizer = ChatBody.parse(data, self.settings.max_inputs), self.model.tokenizer
        self.check_name(body)
        messages = [message.plain() for message in body.messages]
        self._admit("messages", sum(len(message["content"]) for message in messages), body.n, exchange)
        reply = ChatReply(body, self.name, tokenizer)
        await self._answer("messages", lambda: [tokenizer.encode_chat(messages)], len(data), reply, exchange)

    def _admit(self, field: str, length: int, choices: int, exchange: Exchange) -> None:
        check_size(field, length, CHARACTERS_A_TOKEN * self.model.context, "characters or ids")
        check_size("n", choices, self.settings.max_queue, "choices in all")
        self.take_places(choices - 1, exchange)  # the request has one already

    async def _answer(
        self, field: str, encode: Callable[[], list[list[int]]], size: int, reply: Reply, exchange: Exchange
    ) -> None:
        """`encode` gives the prompts that are in `field` of a body of `size` bytes."""
        body, pieces = reply.body, asyncio.Queue[Piece]()
        try:
            prompts = encode() if size < _SHORT_BODY else await asyncio.to_thread(encode)
            generations = [
                exchange.enter_context(self.model.generate(ids, **body.options(sample)))
                for ids, sample in itertools.product(prompts, range(body.n))
            ]
        except InvalidArgument as error:
            raise Failure(400, error, error.option if isinstance(error, BadOption) else field) from None
        exchange.callback(self._count, generations, body.n)
        for index, generation in enumerate(generations):
            self.inbox.put(Choice(index, generation, pieces, body.stream))

        if body.stream:
            await _stream(reply, pieces, generations, exchange)
        else:
            choices = [reply.choice(await pieces.get()) for _ in generations]
            choices.sort(key=lambda choice: choice["index"])
            await exchange.respond(Json({**reply.head, "choices": choices, "usage": _usage(generations, body.n)}))

    def _count(self, generations: list[Generation], samples: int) -> None:
        usage = _usage(generations, samples)
        self.metrics.tokens("prompt").inc(usage["prompt_tokens"])
        self.metrics.tokens("completion").inc(usage["completion_tokens"])


async def _stream(reply: Reply, pieces: asyncio.Queue[Piece], generations: list[Generation], out: Exchange) -> None:
    unfinished = len(generations)
    while unfinished:
        if pieces.empty():
            await out.flush()
        piece = await pieces.get()
        out.events.append(event({**reply.head, "choices": [reply.choice(piece)]}))
        unfinished -= piece.finish_reason is not None
    if reply.body.stream_options.include_usage:
        out.events.append(event({**reply.head, "choices": [], "usage": _usage(generations, reply.body.n)}))
    out.events.append(b"data: [DONE]\n\n")
    await out.flush(last=True)


def _usage(generations: list[Generation], samples: int) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    prompt = sum(generation.prompt_tokens for generation in generations[::samples])
    cached = sum(generation.cached_tokens for generation in generations[::samples])
    completion = sum(generation.completion_tokens for generation in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
