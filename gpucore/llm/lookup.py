"""Prompt lookup: drafts that copy what followed the same few tokens earlier in a sequence."""

import bisect
from typing import NamedTuple

_NGRAM = 3  # tokens that must match, except where a copy resumes
_MATCHES = (_NGRAM, 5, 8, 16)  # the lengths of match that are counted apart
_PRIORS = (0.6, 0.4, 0.55, 0.7, 0.85)  # the chance that a copy goes on, below each of those and above
_RESUMED = 8  # tokens: a copy of so many is expected to resume after a change
_LONGEST_CHANGE = 32  # tokens, added or left out
_FADING = 0.9  # so about the last ten trials count


class Acceptance:
    """The chance that a drafted token is right, from counts of recent trials."""

    def __init__(self, prior: float) -> None:
        self.chance = prior

    def count(self, right: bool) -> None:
        self.chance = _FADING * self.chance + (1 - _FADING) * right


class _Break(NamedTuple):
    """Where a copy broke off."""

    source: int  # of the token that did not come
    end: int  # the length of the sequence, with the one that came instead


class PromptLookup:
    """It guesses every token, drafted or not, so it learns how often it is right at no cost to the device."""

    def __init__(self, prompt: list[int]) -> None:
        ngrams = zip(*(prompt[offset:-1] for offset in range(_NGRAM)), strict=False)
        self._after = {ngram: start + _NGRAM for start, ngram in enumerate(ngrams)}  # its latest occurrence
        self._acceptances = [Acceptance(prior) for prior in _PRIORS]
        self._prompt_tokens = self._followed = len(prompt)
        self._source = self._matched = 0  # where the next guess stands, and how many tokens before it match
        self._break: _Break | None = None
        self.chance = self.chance_before = 0.0  # of the next guess, and of the last
        self._search(prompt, len(prompt))

    def follow(self, ids: list[int]) -> None:
        """Catch up with a sequence's ids."""
        for end in range(self._followed + 1, len(ids) + 1):
            self.chance_before = self.chance
            if self._matched:
                right = ids[self._source] == ids[end - 1]
                self._acceptance().count(right)
                copied = min(self._matched, self._followed - self._prompt_tokens)  # by the reply
                if not right and copied >= _RESUMED:
                    self._break = _Break(self._source, end)
                self._source, self._matched = self._source + 1, (self._matched + 1) * right
            self._search(ids, end)
            self._followed = end

    def draft(self, ids: list[int], count: int) -> list[int]:
        """A copy that reaches the end starts over, as a repeating pattern would."""
        copied = ids[self._source : self._source + count]
        return (copied * count)[:count]

    def _search(self, ids: list[int], end: int) -> None:
        ngram = tuple(ids[max(end - _NGRAM, 0) : end])
        if not self._matched and (source := self._resumption(ids, end) or self._after.get(ngram)):
            most = min(source, _MATCHES[-1])
            differences = (back for back in range(1, most) if ids[source - back - 1] != ids[end - back - 1])
            self._source, self._matched = source, next(differences, most)
        self._after[ngram] = end
        self.chance = self._acceptance().chance if self._matched else 0

    def _resumption(self, ids: list[int], end: int) -> int | None:
        """An edit changes a few tokens and goes on copying. So soon after a break, one token is match enough."""
        if not self._break or end - self._break.end >= _LONGEST_CHANGE:
            return None
        nearby = range(self._break.source + 1, min(self._break.source + _LONGEST_CHANGE, end - 1))
        return next((source for source in nearby if ids[source - 1] == ids[end - 1]), None)

    def _acceptance(self) -> Acceptance:
        return self._acceptances[bisect.bisect(_MATCHES, self._matched)]
