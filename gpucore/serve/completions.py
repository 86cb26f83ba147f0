"""/v1/completions, /v1/chat/completions and /v1/responses."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, ParamSpec, TypeAlias, TypeVar

from gpucore.core.errors import InvalidArgument, UnsupportedModel
from gpucore.llm import LLM, ChatPrompt, Generation
from gpucore.llm.options import BadOption
from gpucore.serve.bodies import CompletionBody, GenerationBody
from gpucore.serve.chat_body import ChatBody, ConversationBody
from gpucore.serve.choices import ChatReply, TextReply
from gpucore.serve.exchange import Exchange
from gpucore.serve.relay import Choice, Delta, relay
from gpucore.serve.replies import Asked, Reply, Usage
from gpucore.serve.responses_body import ResponsesBody
from gpucore.serve.responses_reply import ResponsesReply
from gpucore.serve.service import CHARACTERS_A_TOKEN, Service
from gpucore.serve.wire import Failure, Json, check_size

Encoder: TypeAlias = Callable[[], list[int] | ChatPrompt]
Chat = TypeVar("Chat", bound=ConversationBody)
P = ParamSpec("P")
T = TypeVar("T")

# Less work than this costs less than handing it to a thread. More would hold up other clients.
_SHORT_BODY = 1024  # bytes to tokenise
_FEW_IDS = 1 << 16  # to check, over all of a request's generations
_IDS_A_BIAS = 32  # an entry of logit_bias takes about as long to check as so many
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
    _expected = 0  # short requests whose prompts are being made

    def warm(self) -> None:
        """Run each size of batch and prompt that may have kernels of its own."""
        llm, on_cpu = self.model, any(device.info.kind == "cpu" for device in self.devices)
        if llm.tokenizer.chat_template:
            with contextlib.suppress(InvalidArgument):  # a template may insist on other messages
                llm.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
        # The first grammar indexes the vocabulary, and holds the GIL for up to a second meanwhile.
        with contextlib.suppress(UnsupportedModel):  # a model with no end token takes no grammar
            llm.generate([0], regex=".*", max_tokens=1).wait()
        if not on_cpu:
            self._warm_rows_of_logits()
        batches = [(count, 2) for count in ((1, 4) if on_cpu else (1, 2, 4, 8, 16, 24, 32, 48, 64))]
        prompts = [(1, length) for length in ((24,) if on_cpu else (24, 48, 100, 200, 600, 2100))]
        # The model keeps only its latest recordings, so the usual options go last.
        kinds: list[dict[str, Any]] = [{"temperature": 1.0, "top_p": 0.9, "logprobs": 5}, {}]
        for first, (options, (count, length)) in enumerate(itertools.product(kinds, prompts + batches)):
            ids = [(first + at) % len(llm.tokenizer) for at in range(min(length, llm.context))]
            llm.generate_batch([ids] * min(count, llm.plan.max_sequences), max_tokens=3, ignore_eos=True, **options)

    def _warm_rows_of_logits(self) -> None:
        """Scoring a prompt and checking a draft take several rows, and each small count may have its own kernel."""
        llm = self.model
        for count in range(1, min(10, llm.context)):
            llm.generate([0] * (1 + count), prompt_logprobs=True, max_tokens=0).wait()
        repeating = [0] * min(24, llm.context)  # so that drafts are found in it, and come true
        for count in (3, 5, 9, 33):
            llm.generate(repeating, logit_bias={0: 100}, max_tokens=count, ignore_eos=True).wait()

    def work(self) -> None:
        relay(self.inbox, lambda: self._expected)

    async def complete(self, given: dict[str, Any], exchange: Exchange) -> None:
        def encode(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, str):
                return self.model.tokenizer.encode(prompt, True, body.parse_special, limit=self.model.context)
            return prompt

        body = self.parse(CompletionBody, given)
        prompts = body.prompts
        self.check_length("prompt", max(map(len, prompts)))
        encoders = [functools.partial(encode, prompt) for prompt in prompts]
        await self._answer(body, "prompt", encoders, exchange.received >= _SHORT_BODY, TextReply, exchange)

    async def chat(self, given: dict[str, Any], exchange: Exchange) -> None:
        await self._converse(self.parse(ChatBody, given), ChatReply, exchange)

    async def respond(self, given: dict[str, Any], exchange: Exchange) -> None:
        await self._converse(self.parse(ResponsesBody, given), ResponsesReply, exchange)

    def check_length(self, field: str, length: int) -> None:
        check_size(field, length, CHARACTERS_A_TOKEN * self.model.context, "characters or ids")

    def renderer(self, body: ConversationBody) -> Callable[[], ChatPrompt]:
        """To be called on another thread, since a template is a program, and may take long on any messages."""
        messages = body.conversation()
        self.check_length(body.conversation_field, sum(len(message["content"] or "") for message in messages))
        return functools.partial(self.model.chat_prompt, messages, **body.chat_options())

    async def _converse(self, body: Chat, shape: type[Reply[Chat]], exchange: Exchange) -> None:
        await self._answer(body, body.conversation_field, [self.renderer(body)], True, shape, exchange)

    async def _answer(
        self,
        body: Asked,
        field: str,
        encoders: Sequence[Encoder],
        slow: bool,
        shape: type[Reply[Asked]],
        exchange: Exchange,
    ) -> None:
        """Each of `encoders` gives a prompt that is in `field`. They run on other threads if they may be `slow`."""
        choices = len(encoders) * body.n
        check_size("n", choices, self.settings.max_queue, "choices in all")
        self.take_slots(choices - 1, exchange.slots)  # the request has one already
        short = exchange.received < _SHORT_BODY
        self._expected += short
        try:
            with blaming(field, body):
                generations = await self._generate(body, encoders, slow)
        finally:
            self._expected -= short
        exchange.callback(self._count, generations, body.n)
        deltas = _Deltas(choices, exchange.slots.close)
        for index, generation in enumerate(generations):
            exchange.enter_context(generation)
            self.inbox.put(Choice(index, generation, deltas, body.stream))
        reply = shape(body, self.name, self.model.tokenizer, generations)
        await (_stream if body.stream else _send_whole)(reply, deltas, exchange)

    async def _generate(self, body: GenerationBody, encoders: Sequence[Encoder], slow: bool) -> list[Generation]:
        def generate() -> list[Generation]:
            samples = itertools.product(prompts, range(body.n))
            return [self.model.generate(prompt, **body.options(sample)) for prompt, sample in samples]

        prompts, to_check = [], 0
        for encoder in encoders:  # one at a time, so that other requests get threads in between
            prompts.append(prompt := await _in_thread_if(slow, encoder))
            length = len(prompt.ids if isinstance(prompt, ChatPrompt) else prompt)
            to_check += body.n * (length + _IDS_A_BIAS * len(body.logit_bias or ()))
            if length > self.model.context:
                break  # `generate` will refuse it, so the rest would be wasted
        return await _in_thread_if(body.has_grammar or to_check > _FEW_IDS, generate)

    def _count(self, generations: list[Generation], samples: int) -> None:
        usage, tokens = Usage.of(generations, samples), self.metrics.tokens
        tokens("prompt").inc(usage.prompt)
        tokens("completion").inc(usage.completion)
        tokens("drafted").inc(sum(generation.drafted_tokens for generation in generations))
        tokens("accepted").inc(sum(generation.accepted_tokens for generation in generations))


@contextlib.contextmanager
def blaming(field: str, body: GenerationBody | None = None) -> Iterator[None]:
    """What the library refuses is the fault of `field`, unless it names an option."""
    try:
        yield
    except BadOption as error:
        raise Failure(400, error, body.field_of(error.option) if body else error.option) from None
    except InvalidArgument as error:
        raise Failure(400, error, field) from None


async def _send_whole(reply: Reply[Any], deltas: asyncio.Queue[Delta], out: Exchange) -> None:
    finished = []
    for _ in reply.generations:
        finished.append(delta := await deltas.get())
        if delta.error:
            raise delta.error
    finished.sort(key=attrgetter("choice"))
    await out.respond(Json(await _in_thread_if(sum(map(reply.cost, finished)) > _FEW_LOGPROBS, reply.whole, finished)))


async def _stream(reply: Reply[Any], deltas: asyncio.Queue[Delta], out: Exchange) -> None:
    unfinished, out.error_event = len(reply.generations), reply.error_event
    while unfinished:
        if deltas.empty():
            await out.flush()
        elif len(out.events) >= _FEW_EVENTS:  # the backlog of a client that fell behind
            await out.flush()
            await asyncio.sleep(0)
        delta = await deltas.get()
        if delta.error:
            raise delta.error
        long = reply.cost(delta) > _FEW_LOGPROBS
        if events := await asyncio.to_thread(reply.events, delta) if long else reply.events(delta):
            out.events.append(events)
        unfinished -= delta.finish_reason is not None
    out.events.append(reply.last_events())
    await out.flush(last=True)


async def _in_thread_if(long: bool, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.to_thread(work, *args, **kwargs) if long else work(*args, **kwargs)
