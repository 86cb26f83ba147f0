"""`LLM`: a language model on a device, or split over several."""

import functools
import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, TypeLike
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.core.locking import cached_property, postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.formats.files import PathLike
from gpucore.formats.messages import Message
from gpucore.formats.text_lists import list_items
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm import request
from gpucore.llm.chat.markers import Markers
from gpucore.llm.chat.parser import ReplyParser
from gpucore.llm.chat.prompt import (
    ChatAndOptionKeywords,
    ChatKeywords,
    ChatOptions,
    ChatPrompt,
    render_chat,
    reply_format,
)
from gpucore.llm.engine import Activity, Engine
from gpucore.llm.generation import Generation
from gpucore.llm.loading import Devices, load_model
from gpucore.llm.options import BadOption, Keywords, Options, from_keywords
from gpucore.llm.plan import Limits, MemoryPlan
from gpucore.llm.scheduler import Scheduler
from gpucore.models.architecture import Architecture
from gpucore.models.loading import Progress
from gpucore.registry import resolve

if TYPE_CHECKING:
    from gpucore.llm.grammar.constraint import Grammars

Prompt: TypeAlias = str | Iterable[int] | ChatPrompt


class LLM(Sealed):
    """A language model, warm on its devices. Threads may share it, and their requests run as one batch."""

    def __init__(self, name: str, scheduler: Scheduler, tokenizer: Tokenizer, started: float) -> None:
        runner = scheduler.runner
        self.name, self.tokenizer, self.device = name, tokenizer, runner.device
        self.devices: tuple[Device, ...] = scheduler.devices  # all that hold some of it, the fastest first
        self.architecture: Architecture = runner.workspace.model.architecture
        self.plan: MemoryPlan = runner.plan
        self.context = self.plan.context
        self._engine = Engine(scheduler, name)
        self._markers = Markers(self.tokenizer.vocabulary)
        self.load_seconds = time.perf_counter() - started

    @classmethod
    def load(
        cls,
        model: PathLike,
        device: Devices = None,
        *,
        revision: str | None = None,
        draft: PathLike | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: TypeLike | None = None,
        max_sequences: int | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Load a GGUF file or a Hugging Face folder, by its path or hub name. After a failure nothing stays allocated.

        A hub name is "owner/repository", "owner/repository:file" or "owner/repository:Q4_K_M", and `revision` its
        branch, tag or commit.
        `device` may be a list, or read "cuda:0+cpu". What does not fit on the fastest then goes to the next.
        `draft` is a smaller model with the same vocabulary, whose guesses this one checks.
        `context` is the most tokens in a sequence: by default the model's own, up to 8,192 and to what fits.
        `cache_tokens` is the size of the cache that all sequences share, and `max_sequences` how many run at once.
        `cache_dtype="int8"` about halves that cache's bytes, and a draft model's, at a small cost in accuracy.
        `progress` gets the bytes done and the bytes in all.
        """
        if not (progress is None or callable(progress)):
            raise InvalidArgument(f"progress is a function of the bytes done and the bytes in all, not {progress!r}")
        started, limits = time.perf_counter(), Limits(context, cache_tokens, max_sequences, cache_dtype)
        scheduler, tokenizer = load_model(
            model, device, revision=revision, draft=draft, limits=limits, progress=progress
        )
        return cls(str(model), scheduler, tokenizer, started)

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> Generation:
        """Continue a text, a list of ids or a `chat_prompt`. The keywords are the fields of `Options`.

        A text gets the BOS that the model expects, and special tokens written in it stay text unless `parse_special`.
        """
        return Generation(self._engine, self._sequence(prompt, from_keywords(Options, options)))

    def chat(
        self,
        messages: Sequence[Message],
        *,
        template: Mapping[str, Any] | None = None,
        **keywords: Unpack[ChatAndOptionKeywords],
    ) -> Generation:
        """Reply to `[{"role": "user", "content": "Hi"}, ...]`, with the keywords of `chat_prompt` and `generate`.

        `template` is another name for `chat_template_kwargs`.
        """
        options: dict[str, Any] = dict(keywords)
        if template is not None and options.setdefault("chat_template_kwargs", template) is not template:
            raise InvalidArgument("template and chat_template_kwargs are one keyword; give only one of them")
        if unknown := options.keys() - (known := ChatAndOptionKeywords.__optional_keys__):
            raise InvalidArgument(suggest("option", min(unknown), sorted(known)))
        of_chat = {name: options.pop(name) for name in options.keys() & ChatKeywords.__optional_keys__}
        return self.generate(self.chat_prompt(messages, **of_chat), **options)

    def chat_prompt(self, messages: Sequence[Message], **keywords: Unpack[ChatKeywords]) -> ChatPrompt:
        """A conversation as a prompt, for several replies or for `generate_batch`. The keywords are `ChatOptions`."""
        return render_chat(self.tokenizer, messages, from_keywords(ChatOptions, keywords), self.context)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Keywords]) -> list[Generation]:
        """`generate` for many prompts at once. Returns their finished generations, in order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InvalidArgument("generate_batch takes a list of prompts; for one, use generate")
        checked = from_keywords(Options, options)
        sequences = []
        for number, prompt in enumerate(list_items(prompts, "prompt")):
            try:
                sequences.append(self._sequence(prompt, checked))
            except BadOption:
                raise
            except InvalidArgument as error:
                raise InvalidArgument(f"prompt {number}: {error.message}") from None
        generations, caller = [], object()
        try:
            for sequence in sequences:
                generations.append(Generation(self._engine, sequence))
                generations[-1].expect(caller)
            return [generation.wait() for generation in generations]
        except BaseException:
            for generation in generations:
                generation.close()
            raise

    def logits(self, ids: Prompt) -> Array:
        """float32 [len(ids), vocabulary]: after each id, the scores of the next."""
        sequence = self._sequence(ids, Options())
        sequence.logits = logits = np.empty((len(sequence.ids), self.architecture.vocabulary), np.float32)
        with Generation(self._engine, sequence) as generation:
            generation.wait()
        sequence.logits = None
        return logits

    @property
    def activity(self) -> Activity:
        """A snapshot of what the scheduler is doing, for monitoring."""
        return self._engine.activity()

    @property
    def nbytes(self) -> int:
        """The size of the weights on all its devices."""
        return self.plan.weights

    def check_residency(self, device: Device | str | None = None) -> None:
        """Raise NotResident unless the drivers say that the weights and the cache are in their devices' own memory.

        With one of its `devices`, only what lies there is checked.
        """
        devices = self.devices if device is None else (resolve(device),)
        if devices[0] not in self.devices:
            raise InvalidArgument(f"{self.name} is on {self._device_ids}, so none of it lies on {devices[0].id}")
        for tensor in self._engine.scheduler.tensors:
            if tensor.device in devices:
                tensor.buffer.check_residency(self.name)

    def close(self) -> None:
        """Free its memory, and fail any unfinished generation. Dropping it and its generations frees it too."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.name}, {self.architecture.name} on {self._device_ids}, {self.plan}>"

    @property
    def _device_ids(self) -> str:
        return "+".join(device.id for device in self.devices)

    @cached_property
    def _grammars(self) -> "Grammars":
        with postponing_forks():
            from gpucore.llm.grammar.constraint import Grammars
        return Grammars(self.tokenizer, self._markers)

    def _sequence(self, prompt: Prompt, options: Options) -> request.Sequence:
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, True, options.parse_special, limit=self.context)
        else:
            ids = self._ids(prompt.ids if isinstance(prompt, ChatPrompt) else prompt)
        if not ids:
            raise InvalidArgument("the prompt is empty, and this model needs at least one token to continue")
        if len(ids) > self.context:
            raise InvalidArgument(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}; "
                "shorten it, or load the model with a larger context"
            )
        if strange := [token for token in options.logit_bias if not 0 <= token < self.architecture.vocabulary]:
            raise BadOption.about("logit_bias", f"in logit_bias, {self._no_token(strange[0])}")
        form = reply_format(self.tokenizer, self._markers, prompt if isinstance(prompt, ChatPrompt) else ids, options)
        if form is None:
            return request.Sequence(ids, options, self.tokenizer, self.context)
        constraint = self._grammars.constraint(form) if form.constrained else None
        new_parser = functools.partial(ReplyParser, form, self.tokenizer, options.stop)
        return request.Sequence(ids, options, self.tokenizer, self.context, constraint, new_parser)

    def _ids(self, prompt: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, list_items(prompt, "id")))
        except (TypeError, InvalidArgument):
            raise InvalidArgument("a prompt is a string or a list of token ids; for messages, use chat") from None
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.architecture.vocabulary:
                raise InvalidArgument(self._no_token(token))
        return ids

    def _no_token(self, token: int) -> str:
        return f"{token} is no token id; those go from 0 to {self.architecture.vocabulary - 1}"
