"""Who holds each page of the KV cache. Whole pages outlive their sequence, for the next that starts the same way."""

import array
import hashlib

from gpucore.llm.plan import pages_for
from gpucore.llm.request import Sequence
from gpucore.ops import PAGE

_REMEMBERED_PROMPTS = 1024


class Pages:
    """Kernels round differently for passes of different shapes, so reuse is limited where text should repeat.

    A seeded prompt runs in passes of `grain` tokens and shares only those, with other seeded ones. A greedy prompt
    that comes again runs its last pass again.
    """

    def __init__(self, count: int, grain: int) -> None:
        self.grain = grain
        self._users = [0] * count
        self._idle = dict.fromkeys(range(count))  # in the order in which they are given out
        self._blank = list(self._idle)[::-1]  # those of the idle ones with nothing to reuse, which go first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._last_passes: dict[int, int] = {}  # where each began, by the hash of its prompt

    @property
    def idle(self) -> int:
        return len(self._idle)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give a sequence pages for all its ids, if that leaves `spare` idle."""
        shared = self._shared(sequence)
        if pages_for(len(sequence.ids)) - sum(self._users[page] > 0 for page in shared) + spare > self.idle:
            return False
        sequence.pages = [self._hold(page) for page in shared]
        sequence.cached = sequence.sound = len(shared) * PAGE
        if not sequence.tokens:
            sequence.reused = sequence.cached
        return self.grow(sequence, len(sequence.ids))

    def catch_up(self, sequence: Sequence) -> None:
        """Skip ahead in its prompt, if pages published since it was admitted reach further than it has."""
        if len(self._shared(sequence)) * PAGE > sequence.cached:
            self.release(sequence)
            self.admit(sequence, spare=0)  # it needs no more than it gave back

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """See that it has pages for so many tokens, if there are any."""
        while len(sequence.pages) * PAGE < tokens:
            if not self._idle:
                return False
            page = self._blank.pop() if self._blank else next(iter(self._idle))
            if page in self._digest_of:
                del self._by_digest[self._digest_of.pop(page)]
            sequence.pages.append(self._hold(page))
        return True

    def note_last_pass(self, sequence: Sequence) -> None:
        """The pass that ends a prompt is about to run."""
        self._last_passes.setdefault(hash(tuple(sequence.ids)), sequence.cached)
        if len(self._last_passes) > _REMEMBERED_PROMPTS:
            del self._last_passes[next(iter(self._last_passes))]

    def publish(self, sequence: Sequence) -> None:
        """Offer its whole pages to other sequences."""
        tokens = sequence.sound
        if sequence.options.seed is not None:
            tokens = min(tokens, sequence.prompt_tokens) // self.grain * self.grain
        for page, digest in zip(sequence.pages, _digests(sequence, tokens), strict=False):
            if digest not in self._by_digest and page not in self._digest_of:
                self._by_digest[digest], self._digest_of[page] = page, digest

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for page in reversed(sequence.pages):  # so that a prefix outlasts what follows it
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                if page not in self._digest_of:
                    self._blank.append(page)
        sequence.pages, sequence.cached, sequence.sound = [], 0, 0

    def _shared(self, sequence: Sequence) -> list[int]:
        """The pages that it can take as they are. Its last token always runs, since that gives the logits."""
        tokens = 0 if sequence.logits is not None else len(sequence.ids) - 1
        if sequence.options.seed is None and sequence.options.temperature == 0:
            tokens = min(tokens, self._last_passes.get(hash(tuple(sequence.ids)), tokens))
        shared = []
        for digest in _digests(sequence, tokens):
            if digest not in self._by_digest:
                break
            shared.append(self._by_digest[digest])
        whole = 1 if sequence.options.seed is None else self.grain // PAGE
        return shared[: len(shared) // whole * whole]

    def _hold(self, page: int) -> int:
        self._users[page] += 1
        self._idle.pop(page, None)
        return page


def _digests(sequence: Sequence, tokens: int) -> list[bytes]:
    """For each whole page in so many tokens, a digest of every id up to its end."""
    digests = sequence.digests
    for start in range(len(digests) * PAGE, tokens - PAGE + 1, PAGE):
        before = digests[-1] if digests else bytes([sequence.options.seed is None])
        digests.append(hashlib.sha256(before + array.array("i", sequence.ids[start : start + PAGE])).digest())
    return digests[: tokens // PAGE]
