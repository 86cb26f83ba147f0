"""What every kind of reply is made from: the parts of its tokens, their log-probabilities, and their counts."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import attrs

from gpucore.core.locking import cached_property
from gpucore.llm import Generation, ScoredToken, Token, Tokenizer, ToolCallDelta
from gpucore.serve.bodies import GenerationBody
from gpucore.serve.relay import Delta
from gpucore.serve.wire import Failure, error_event

Asked = TypeVar("Asked", bound=GenerationBody)

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Parts(NamedTuple):
    """What some tokens add to a chat's reply."""

    reasoning: str
    text: str
    calls: list[ToolCallDelta]  # one piece for each call

    @classmethod
    def of(cls, tokens: list[Token]) -> Self:
        reasoning = text = ""
        pieces: dict[int, list[ToolCallDelta]] = {}
        for token in tokens:
            reasoning += token.reasoning
            text += token.text
            for piece in token.tool_calls:
                pieces.setdefault(piece.index, []).append(piece)
        return cls(reasoning, text, list(map(_joined, pieces.values())))


def _joined(pieces: list[ToolCallDelta]) -> ToolCallDelta:
    return attrs.evolve(pieces[0], arguments="".join([piece.arguments for piece in pieces]))


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    completion: int

    @classmethod
    def of(cls, generations: Sequence[Generation], samples: int) -> Self:
        """A prompt counts once, however many samples it has."""
        return cls(
            sum(generation.prompt_tokens for generation in generations[::samples]),
            sum(generation.cached_tokens for generation in generations[::samples]),
            sum(generation.completion_tokens for generation in generations),
        )


class Reply(Generic[Asked]):
    """Turns the deltas of a request's generations into a JSON object, or into the events of a stream."""

    def __init__(self, body: Asked, model: str, tokenizer: Tokenizer, generations: list[Generation]) -> None:
        self.body, self.model, self.tokenizer, self.generations = body, model, tokenizer, generations
        self.alternatives = body.alternatives

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        """From one delta for each choice, in order."""
        raise NotImplementedError

    def events(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def last_events(self) -> bytes:
        raise NotImplementedError

    def error_event(self, failure: Failure) -> bytes:
        return error_event(failure)

    def cost(self, delta: Delta) -> int:
        """About how many tokens must be spelled out for it."""
        return 0 if self.alternatives is None else len(delta.tokens) * (1 + self.alternatives)

    def reasoning_tokens(self) -> int:
        """Each generation's, up to the last that added to its reasoning."""
        return sum(
            next((token.index + 1 for token in reversed(generation.tokens) if token.reasoning), 0)
            for generation in self.generations
        )

    def listed(self, tokens: list[Token]) -> list[Token]:
        """Those that get log-probabilities."""
        if self.alternatives is None:
            return []
        ends = () if self.body.ignore_eos else self.tokenizer.end_ids
        return [token for token in tokens if token.id not in ends]

    def scored(self, token: Token | ScoredToken) -> list[tuple[bytes, float]]:
        """The token and then its alternatives, each as it reads in the middle of a text."""
        pairs = (token.id, token.logprob), *token.alternatives
        return [(self.bytes_of(id), max(logprob, _LEAST_LOGPROB)) for id, logprob in pairs]

    def logprob_entries(self, tokens: list[Token]) -> list[dict[str, Any]]:
        rows = ([_entry(*pair) for pair in self.scored(token)] for token in tokens)
        return [chosen | {"top_logprobs": others} for chosen, *others in rows]

    @cached_property
    def bytes_of(self) -> Callable[[int], bytes]:
        return self.tokenizer.stream().bytes_of


def _entry(data: bytes, logprob: float) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
