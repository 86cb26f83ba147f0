"""Who holds each page of the KV cache. Whole pages outlive their sequence, for the next that starts the same way."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from gpucore.llm.history import History, Span
from gpucore.llm.plan import MemoryPlan, pages_for
from gpucore.llm.request import Sequence
from gpucore.llm.slots import StateSlots
from gpucore.llm.windows import WindowPages
from gpucore.ops import PAGE

_REMEMBERED_PROMPTS = 32_768  # at about 400 bytes each, and 100 more for each earlier turn of a chat


class Scripts:
    """How the latest greedy prompts were first computed. Each is computed that way again, so that its text repeats."""

    def __init__(self) -> None:
        self._histories: OrderedDict[tuple[int, int], History] = OrderedDict()

    def remember(self, sequence: Sequence) -> None:
        """Its prompt has just run."""
        if key := self._key(sequence):
            self._histories.setdefault(key, History(sequence.history.within(0, sequence.prompt_tokens)))
            self._histories.move_to_end(key)
            if len(self._histories) > _REMEMBERED_PROMPTS:
                self._histories.popitem(last=False)

    def find(self, sequence: Sequence) -> History | None:
        return self._histories.get(key) if (key := self._key(sequence)) else None

    def _key(self, sequence: Sequence) -> tuple[int, int] | None:
        options = sequence.options
        scored = options.prompt_logprobs or sequence.logits is not None
        if options.temperature or options.seed is not None or sequence.tokens or scored:
            return None
        return len(sequence.ids), hash(tuple(sequence.ids))


class _Entry(NamedTuple):
    """What a page that is on offer holds. The same ids, computed in other passes, give other bits."""

    digest: bytes  # of every id up to its end
    spans: tuple[Span, ...]  # how it was computed
    parent: int  # the lineage of the page before it, or 0

    @property
    def lineage(self) -> int:
        """Names how it and every page before it were computed."""
        return hash((self.parent, self.spans))


class Pages:
    """A seeded prompt runs in passes of `grain` tokens and shares only those, with other seeded ones."""

    def __init__(self, plan: MemoryPlan, grain: int, scripts: Scripts) -> None:
        count = plan.cache_tokens // PAGE
        self._windows = WindowPages(plan.window_tokens // PAGE, plan.window, plan.pass_tokens) if plan.window else None
        self._slots = StateSlots(plan.state_slots) if plan.state_slots else None
        self._twins = [each for each in (self._windows, self._slots) if each]
        self._grain, self._scripts = grain, scripts
        self._users = [0] * count
        self._idle = dict.fromkeys(range(count))  # in the order in which they are given out
        self._blank = list(self._idle)[::-1]  # those of the idle ones with nothing to reuse, which go first
        self._offered: dict[bytes, dict[int, int]] = {}  # by digest, and then by lineage
        self._entries: dict[int, _Entry] = {}

    def admit(self, sequence: Sequence, spare: int, alone: bool = False) -> bool:
        """Give a sequence pages for all its ids, if that leaves `spare` idle."""
        sequence.script = self._scripts.find(sequence) if alone else None
        shared = self._shared(sequence)
        if pages_for(len(sequence.ids)) - sum(self._users[page] > 0 for page in shared) + spare > len(self._idle):
            return False
        if self._slots and not self._slots.admit(sequence, shared):
            return False
        if self._windows and not self._windows.admit(sequence, shared, spare):
            self._release_twins(sequence)
            return False
        sequence.pages = [self._hold(page) for page in shared]
        sequence.history = History(span for page in shared for span in self._entries[page].spans)
        sequence.cached = sequence.verified = len(shared) * PAGE
        sequence.prefill_end = len(sequence.ids) - (sequence.logits is None)  # a step can run the last, and sample
        if not sequence.tokens:
            sequence.reused = sequence.cached
        return self.grow(sequence, len(sequence.ids))

    def catch_up(self, sequence: Sequence) -> None:
        """Skip ahead in its prompt, if pages published since it was admitted reach further than it has."""
        if len(self._shared(sequence)) * PAGE > sequence.cached:
            self._readmit(sequence)

    def begin_pass(self, sequence: Sequence) -> None:
        """A pass over its prompt is about to start."""
        if self._slots:
            self._slots.mark_prompt(sequence, len(self._matches(sequence)) * PAGE, self._grain_of(sequence))

    def abandon_pass(self, sequence: Sequence) -> None:
        """That pass will not end. Pages can be written again, but its own recurrent state is now partly ahead."""
        if self._slots and sequence.cached and sequence.cached not in sequence.snapshots:
            self._readmit(sequence)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """See that it has pages for so many tokens, if there are any."""
        while len(sequence.pages) * PAGE < tokens:
            if not self._idle:
                return False
            page = self._blank.pop() if self._blank else next(iter(self._idle))
            if entry := self._entries.pop(page, None):
                del self._offered[entry.digest][entry.lineage]
                if not self._offered[entry.digest]:
                    del self._offered[entry.digest]
            for twins in self._twins:
                twins.forget(page)
            sequence.pages.append(self._hold(page))
        if self._slots and not self._slots.slide(sequence, tokens):
            return False
        return not self._windows or self._windows.slide(sequence, tokens)

    def publish(self, sequence: Sequence) -> None:
        """Offer its whole pages to other sequences."""
        tokens, lineage = sequence.verified, 0
        if sequence.options.seed is not None:  # a scored prompt ran in other passes
            alike = 0 if sequence.options.prompt_logprobs else sequence.prompt_tokens
            tokens = min(tokens, alike) // self._grain * self._grain
        for index, (page, digest) in enumerate(zip(sequence.pages, _digests(sequence, tokens), strict=False)):
            entry = self._entries.get(page) or _Entry(digest, _spans(sequence.history, index), lineage)
            lineage = entry.lineage
            offered = self._offered.setdefault(digest, {}).setdefault(lineage, page)
            if offered == page:
                self._entries[page] = entry
            else:
                for twins in self._twins:
                    twins.hand_over(page, offered)

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self._release_twins(sequence)
        for page in reversed(sequence.pages):  # so that a prefix outlasts what follows it
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                if page not in self._entries:
                    self._blank.append(page)
                    for twins in self._twins:
                        twins.forget(page)
        sequence.pages, sequence.cached, sequence.verified, sequence.history = [], 0, 0, History()

    def _readmit(self, sequence: Sequence) -> None:
        self.release(sequence)
        self.admit(sequence, spare=0)  # if that fails, `grow` starts it afresh

    def _release_twins(self, sequence: Sequence) -> None:
        for twins in self._twins:
            twins.release(sequence)

    def _grain_of(self, sequence: Sequence) -> int:
        return PAGE if sequence.options.seed is None else self._grain

    def _shared(self, sequence: Sequence) -> list[int]:
        """The longest run of pages, each computed from the one before, that it can go on from."""
        reached, step = self._matches(sequence), self._grain_of(sequence) // PAGE

        def ancestry(page: int, count: int) -> Iterator[int]:
            yield page
            for index in reversed(range(count - 1)):
                yield (page := reached[index][self._entries[page].parent])

        for count in range(len(reached) // step * step, 0, -step):
            for page in reached[count - 1].values():
                if self._slots and not self._slots.can_resume(page):
                    continue
                if not self._windows or self._windows.can_resume(ancestry(page, count), count):
                    return list(ancestry(page, count))[::-1]
        return []

    def _matches(self, sequence: Sequence) -> list[dict[int, int]]:
        """The pages on offer that hold its ids. Its last token always runs, since that gives the logits."""
        tokens = 0 if sequence.to_score else len(sequence.ids) - 1
        reached: list[dict[int, int]] = []  # for each place, the pages by lineage
        for index, digest in enumerate(_digests(sequence, tokens)):
            parents = reached[-1] if reached else (0,)
            spans = sequence.script and _spans(sequence.script, index)
            pages = {
                lineage: page
                for lineage, page in self._offered.get(digest, {}).items()
                if self._entries[page].parent in parents and spans in (None, self._entries[page].spans)
            }
            if not pages:
                break
            reached.append(pages)
        return reached

    def _hold(self, page: int) -> int:
        self._users[page] += 1
        self._idle.pop(page, None)
        return page


def _spans(history: History, page: int) -> tuple[Span, ...]:
    return history.within(page * PAGE, (page + 1) * PAGE)


def _digests(sequence: Sequence, tokens: int) -> list[bytes]:
    """For each whole page in so many tokens, a digest of every id up to its end."""
    digests = sequence.digests
    for start in range(len(digests) * PAGE, tokens - PAGE + 1, PAGE):
        before = digests[-1] if digests else bytes([sequence.options.seed is None])
        digests.append(hashlib.sha256(before + array.array("i", sequence.ids[start : start + PAGE])).digest())
    return digests[: tokens // PAGE]
