"""What the host adds to each choice of a token: a constraint's mask, the caller's biases, and penalties."""

import copy
from typing import Protocol

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.llm.options import Options


class Constraint(Protocol):
    """Says which tokens a reply may go on with."""

    def write_mask(self, out: Array) -> None:
        """Set bit `id % 32` of the uint32 `out[id // 32]` for each that is allowed. `out` comes zeroed."""

    def advance(self, token: int) -> None:
        """The reply has gained this token, and goes on."""

    def reset(self) -> None:
        """Go back to the start of the reply."""

    def rollback(self, count: int) -> None:
        """Take back the last so many tokens. A copy to try them on would take time in step with the whole reply."""


class Guide:
    """Follows one reply. `ids`, in order, and their `biases` are what to add to its next logits."""

    def __init__(self, options: Options, constraint: Constraint | None) -> None:
        self.constraint, self._options = constraint, options
        self._start()

    @classmethod
    def of(cls, options: Options, constraint: Constraint | None) -> "Guide | None":
        """None if the device can choose each token by itself."""
        needed = constraint or options.logit_bias or options.presence_penalty or options.frequency_penalty
        return cls(options, constraint) if needed else None

    def follow(self, ids: list[int], prompt_tokens: int) -> None:
        """Catch up with a sequence's ids."""
        for token in ids[prompt_tokens + self._followed :]:
            self._advance(token)

    def assuming(self, token: int) -> "Guide":
        """A copy that has gone on with a drafted token. So has their shared constraint, until its `rollback`."""
        ahead = copy.copy(self)
        ahead.biases, ahead._present = self.biases.copy(), self._present.copy()
        ahead._advance(token)
        return ahead

    def reset(self) -> None:
        if self.constraint:
            self.constraint.reset()
        self._start()

    def _start(self) -> None:
        given = sorted(self._options.logit_bias.items())
        self.ids = np.array([token for token, _ in given], np.int32)
        self.biases = np.array([bias for _, bias in given], np.float32)
        self._present: set[int] = set()
        self._followed = 0

    def _advance(self, token: int) -> None:
        if self.constraint:
            self.constraint.advance(token)
        if self._options.presence_penalty or self._options.frequency_penalty:
            self._penalise(token)
        self._followed += 1

    def _penalise(self, token: int) -> None:
        at = int(self.ids.searchsorted(token))
        if token not in self._present:
            self._present.add(token)
            if token not in self._options.logit_bias:
                self.ids, self.biases = np.insert(self.ids, at, token), np.insert(self.biases, at, 0)
            self.biases[at] -= self._options.presence_penalty
        self.biases[at] -= self._options.frequency_penalty
