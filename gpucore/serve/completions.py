"""/v1/completions and /v1/chat/completions."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from gpucore.core.errors import InvalidArgument
from gpucore.llm import LLM, Generation
from gpucore.llm.options import BadOption
from gpucore.serve.bodies import ChatBody, CompletionBody
from gpucore.serve.exchange import Exchange
from gpucore.serve.relay import Choice, Delta, relay
from gpucore.serve.replies import ChatReply, Reply, TextReply
from gpucore.serve.responses import Failure, Json, check_size, event
from gpucore.serve.service import CHARACTERS_A_TOKEN, Service

P = ParamSpec("P")
T = TypeVar("T")

# Less work than this costs less than handing it to a thread. More would hold up other clients.
_SHORT_BODY = 1024  # bytes to tokenise
_FEW_IDS = 1 << 16  # to check, over all of a request's generations
_FEW_LOGPROBS = 1024  # to put into JSON
_FEW_EVENTS = 256  # in one write


class _Deltas(asyncio.Queue[Delta]):
    """Calls `finished` once the model is done with every choice, however far behind the client is."""

    def __init__(self, choices: int, finished: Callable[[], object]) -> None:
        super().__init__()
        self._running, self._on_finish = choices, finished

    def put_nowait(self, delta: Delta) -> None:
        super().put_nowait(delta)
        self._running -= delta.finish_reason is not None
        if not self._running:
            self._on_finish()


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
        def encode(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, str):
                return tokenizer.encode(prompt, True, body.parse_special, limit=self.model.context)
            return prompt

        body, tokenizer = CompletionBody.parse(data, self.settings.max_inputs), self.model.tokenizer
        self.check_name(body)
        prompts = body.prompts
        self._admit("prompt", max(map(len, prompts)), len(prompts) * body.n, exchange)
        encoders = [functools.partial(encode, prompt) for prompt in prompts]
        await self._answer("prompt", encoders, len(data), TextReply(body, self.name, tokenizer), exchange)

    async def chat(self, data: bytes, exchange: Exchange) -> None:
        body, tokenizer = ChatBody.parse(data, self.settings.max_inputs), self.model.tokenizer
        self.check_name(body)
        length = sum(len(part.text) for message in body.messages for part in message.content)
        self._admit("messages", length, body.n, exchange)
        messages = [message.plain() for message in body.messages]
        encoder = functools.partial(tokenizer.encode_chat, messages, limit=self.model.context)
        await self._answer("messages", [encoder], len(data), ChatReply(body, self.name, tokenizer), exchange)

    def _admit(self, field: str, length: int, choices: int, exchange: Exchange) -> None:
        check_size(field, length, CHARACTERS_A_TOKEN * self.model.context, "characters or ids")
        check_size("n", choices, self.settings.max_queue, "choices in all")
        self.take_slots(choices - 1, exchange.slots)  # the request has one already

    async def _answer(
        self, field: str, encoders: Sequence[Callable[[], list[int]]], size: int, reply: Reply, exchange: Exchange
    ) -> None:
        """Each of `encoders` gives a prompt that is in `field` of a body of `size` bytes."""

        def generate() -> list[Generation]:
            samples = itertools.product(prompts, range(body.n))
            return [self.model.generate(ids, **body.options(sample)) for ids, sample in samples]

        body, prompts = reply.body, []
        try:
            for encoder in encoders:  # one at a time, so that other requests get threads in between
                prompts.append(await _in_thread_if(size >= _SHORT_BODY, encoder))
                if len(prompts[-1]) > self.model.context:
                    break  # `generate` will refuse it, so the rest would be wasted
            generations = await _in_thread_if(sum(map(len, prompts)) * body.n > _FEW_IDS, generate)
        except InvalidArgument as error:
            raise Failure(400, error, error.option if isinstance(error, BadOption) else field) from None
        exchange.callback(self._count, generations, body.n)
        deltas = _Deltas(len(generations), exchange.slots.close)
        for index, generation in enumerate(generations):
            exchange.enter_context(generation)
            self.inbox.put(Choice(index, generation, deltas, body.stream))

        if body.stream:
            await _stream(reply, deltas, generations, exchange)
        else:
            choices = [await _choice(reply, await deltas.get()) for _ in generations]
            choices.sort(key=lambda choice: choice["index"])
            await exchange.respond(Json({**reply.head, "choices": choices, "usage": _usage(generations, body.n)}))

    def _count(self, generations: list[Generation], samples: int) -> None:
        usage = _usage(generations, samples)
        self.metrics.tokens("prompt").inc(usage["prompt_tokens"])
        self.metrics.tokens("completion").inc(usage["completion_tokens"])


async def _stream(reply: Reply, deltas: asyncio.Queue[Delta], generations: list[Generation], out: Exchange) -> None:
    unfinished = len(generations)
    while unfinished:
        if deltas.empty():
            await out.flush()
        elif len(out.events) >= _FEW_EVENTS:  # the backlog of a client that fell behind
            await out.flush()
            await asyncio.sleep(0)
        delta = await deltas.get()
        out.events.append(event({**reply.head, "choices": [await _choice(reply, delta)]}))
        unfinished -= delta.finish_reason is not None
    if reply.body.stream_options.include_usage:
        out.events.append(event({**reply.head, "choices": [], "usage": _usage(generations, reply.body.n)}))
    out.events.append(b"data: [DONE]\n\n")
    await out.flush(last=True)


async def _choice(reply: Reply, delta: Delta) -> dict[str, Any]:
    alternatives = reply.body.alternatives
    logprobs = 0 if alternatives is None else len(delta.tokens) * (1 + alternatives)
    return await _in_thread_if(logprobs > _FEW_LOGPROBS, reply.choice, delta)


async def _in_thread_if(long: bool, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.to_thread(work, *args, **kwargs) if long else work(*args, **kwargs)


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
