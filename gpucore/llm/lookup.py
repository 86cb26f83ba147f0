"""Prompt lookup: drafts that copy what followed the same few tokens earlier in a sequence."""

import bisect

_NGRAM = 3  # tokens that must match
_MATCHES = (5, 8, 16)  # the lengths of match at which copying becomes surer
_PRIORS = (0.4, 0.55, 0.7, 0.85)  # the chance that it goes on, below each of those and above
_FADING = 0.9  # so about the last ten trials count


class Acceptance:
    """The chance that a drafted token is right, from counts of recent trials."""

    def __init__(self, prior: float) -> None:
        self.chance = prior

    def count(self, right: bool) -> None:
        self.chance = _FADING * self.chance + (1 - _FADING) * right


class PromptLookup:
    """It guesses every token, drafted or not, so it learns how often it is right at no cost to the device."""

    def __init__(self, prompt: list[int]) -> None:
        ngrams = zip(*(prompt[offset:-1] for offset in range(_NGRAM)), strict=False)
        self._after = {ngram: start + _NGRAM for start, ngram in enumerate(ngrams)}  # its latest occurrence
        self._acceptances = [Acceptance(prior) for prior in _PRIORS]
        self._followed = len(prompt)
        self._source = self._matched = 0  # where the next guess stands, and how many tokens before it match
        self.chance = self.chance_before = 0.0  # of the next guess, and of the last
        self._search(prompt, len(prompt))

    def follow(self, ids: list[int]) -> None:
        """Catch up with a sequence's ids."""
        for end in range(self._followed + 1, len(ids) + 1):
            self.chance_before = self.chance
            if self._matched:
                right = ids[self._source] == ids[end - 1]
                self._acceptance().count(right)
                self._source, self._matched = self._source + 1, (self._matched + 1) * right
            self._search(ids, end)
            self._followed = end

    def draft(self, ids: list[int], count: int) -> list[int]:
        """A copy that reaches the end starts over, as a repeating pattern would."""
        copied = ids[self._source : self._source + count]
        return (copied * count)[:count]

    def _search(self, ids: list[int], end: int) -> None:
        ngram = tuple(ids[max(end - _NGRAM, 0) : end])
        if not self._matched and (source := self._after.get(ngram)):
            most = min(source, _MATCHES[-1])
            differences = (back for back in range(_NGRAM, most) if ids[source - back - 1] != ids[end - back - 1])
            self._source, self._matched = source, next(differences, most)
        self._after[ngram] = end
        self.chance = self._acceptance().chance if self._matched else 0

    def _acceptance(self) -> Acceptance:
        return self._acceptances[bisect.bisect(_MATCHES, self._matched)]
