"""The slots of recurrent state: one for each sequence, and the rest for snapshots that a prefix can resume from."""

from gpucore.llm.request import Sequence
from gpucore.llm.twins import Twins
from gpucore.ops import PAGE

_REWRITTEN = 8  # tokens; a template may write the end of a prompt differently in the next turn, as with `<think>`


class StateSlots(Twins):
    """A snapshot is the state at the end of a page. The pass that reaches that token saves it there, at no more cost.

    Snapshots are taken where a later prompt is likely to part from this one: near the prompt's end, at the end of what
    it shares with the cache, and at the latest pages of the reply.
    """

    def can_resume(self, last_page: int) -> bool:
        return last_page in self._twin_of

    def admit(self, sequence: Sequence, shared: list[int]) -> bool:
        """Give it the snapshot at the end of `shared`, if that leaves a slot for its own state."""
        resumed = [self._twin_of[page] for page in shared[-1:]]
        if len(self._idle) <= sum(slot in self._idle for slot in resumed):
            return False
        sequence.snapshots = {len(shared) * PAGE: self._hold(slot) for slot in resumed}
        return True

    def slide(self, sequence: Sequence, tokens: int) -> bool:
        """Let go of the slots that it has passed, and try to hold those that its next step needs, up to `tokens`.

        Any token of a draft may turn out to be the last, so the state after each goes into a slot of its own.
        """
        cached, stepping = sequence.cached, not sequence.prefilling
        for end in [end for end in sequence.snapshots if end < cached or (stepping and end > cached)]:
            self._let_go(slot := sequence.snapshots.pop(end))
            if end > cached and slot in self._page_of:
                self.forget(self._page_of[slot])
        if sequence.slot is None:
            if not self._idle:
                return False
            sequence.slot = self._take()
        for end in range(cached + 1, tokens + 1) if stepping else ():
            if end % PAGE == 0 and end > sequence.prompt_tokens:
                if end - 2 * PAGE > sequence.prompt_tokens:  # a long reply must not push out others' snapshots
                    self.forget(sequence.pages[end // PAGE - 3])
                self._mark(sequence, end)
            elif end < tokens and self._idle:
                sequence.snapshots[end] = self._take()
            if end < tokens and end not in sequence.snapshots:
                return False
        return True

    def mark_prompt(self, sequence: Sequence, matched: int, grain: int) -> None:
        """Before a pass over its prompt, of which the cache holds `matched` tokens."""
        for end in (matched, sequence.prompt_tokens - _REWRITTEN):
            self._mark(sequence, end // grain * grain)

    def release(self, sequence: Sequence) -> None:
        for slot in sequence.snapshots.values():
            self._let_go(slot)
        if sequence.slot is not None:
            self._let_go(sequence.slot)
        sequence.slot, sequence.snapshots = None, {}

    def _mark(self, sequence: Sequence, end: int) -> None:
        if end > sequence.cached and end not in sequence.snapshots and self._idle:
            sequence.snapshots[end] = self._take(sequence.pages[end // PAGE - 1])
