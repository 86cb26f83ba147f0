"""Drafts from a smaller model, which has a cache of its own."""

from gpucore.llm.pages import Pages, Scripts
from gpucore.llm.request import Sequence
from gpucore.llm.runner import Runner


class DraftModel:
    """Each sequence has a shadow there, which falls behind while it is not drafted for, and then catches up."""

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        """`vocabulary` is the other model's, which may be padded less."""
        self._runner, self._vocabulary = runner, vocabulary
        self._pages = Pages(runner.plan, runner.seeded_tokens, Scripts())
        self._shadows: dict[Sequence, Sequence] = {}

    def keep_only(self, sequences: list[Sequence]) -> None:
        for sequence in [sequence for sequence in self._shadows if sequence not in sequences]:
            self._pages.release(self._shadows.pop(sequence))

    def draft(self, sequences: list[Sequence], count: int) -> dict[Sequence, list[int]]:
        """For those whose shadows fit, and are no more than one pass behind."""
        for sequence in sequences:
            if self._make_room(sequence, count) and self.is_behind(sequence):
                self._catch_up(self._shadows[sequence])
        ready = [each for each in sequences if self._make_room(each, count) and not self.is_behind(each)]
        shadows = [self._shadows[sequence] for sequence in ready]
        drafts = self._runner.propose(shadows, count) if ready else []
        for shadow, draft in zip(shadows, drafts, strict=True):
            if draft:
                shadow.verified, shadow.draft = len(shadow.ids), draft[:-1]  # that much has run beyond its ids
        pairs = zip(ready, drafts, strict=True)
        return {sequence: draft for sequence, draft in pairs if draft and max(draft) < self._vocabulary}

    def is_behind(self, sequence: Sequence) -> bool:
        return sequence in self._shadows and self._shadows[sequence].prefilling

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Bring its shadow's ids up to date, and give it pages. One that does not fit loses those that it has."""
        fits = len(sequence.ids) + count <= self._runner.plan.context
        shadow = self._shadows.get(sequence)
        new = sequence.ids[len(shadow.ids) if shadow else 0 :]
        fits = fits and max(new, default=0) < self._runner.workspace.model.architecture.vocabulary  # it may pad less
        if shadow:
            _follow(shadow, sequence.ids)
        else:
            shadow = self._shadows[sequence] = sequence.shadow()
            fits = fits and self._pages.admit(shadow, spare=0)
        if fits and self._pages.grow(shadow, len(shadow.ids) + (0 if shadow.prefilling else count)):
            return True
        self._pages.release(self._shadows.pop(sequence))
        return False

    def _catch_up(self, shadow: Sequence) -> None:
        most = self._runner.plan.pass_tokens if shadow.options.seed is None else self._runner.seeded_tokens
        self._pages.begin_pass(shadow)
        list(self._runner.prompt([shadow], [min(shadow.pending - 1, most)]))


def _follow(shadow: Sequence, ids: list[int]) -> None:
    """It keeps what it computed for as much of its last draft as came true."""
    new = ids[len(shadow.ids) :]
    if new and shadow.verified == len(shadow.ids):
        wrong = (index for index, pair in enumerate(zip(shadow.draft, new, strict=False)) if pair[0] != pair[1])
        shadow.cached = len(shadow.ids) + next(wrong, min(len(shadow.draft), len(new) - 1))
    shadow.ids += new
    shadow.draft, shadow.prefill_end = [], len(ids) - 1
