"""How long a device takes over a batch, and so how much work makes one piece. The vectors do not depend on it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from gpucore.core.device import Device
from gpucore.core.streams import Event, Timer

PIECE_SECONDS = 0.1
_WORTH_TIMING = 0.01  # seconds of work, beside which a timer's two events cost nothing
_UNTIMED = contextlib.nullcontext()


class _Timing(NamedTuple):
    timer: Timer
    end: Event
    size: int
    share: float


class Pace:
    """Learnt from the largest batches so far, since a small one takes longer for each token."""

    def __init__(self) -> None:
        self.seconds_a_token = 0.0
        self._size = 0  # the largest timed
        self._running: _Timing | None = None

    def blocks_a_piece(self, size: int, blocks: int) -> int:
        """How many of a model's `blocks` to run at a time over `size` tokens."""
        self._learn()
        return self._within_a_piece(size / blocks, blocks)

    def batches_a_piece(self, size: int, most: int) -> int:
        return self._within_a_piece(size, most)

    def timing(self, device: Device, size: int, share: float = 1) -> contextlib.AbstractContextManager[object]:
        """Learn from the work queued within: a `share` of the model over `size` tokens."""
        if self._running or (size <= 2 * self._size and size * self.seconds_a_token < _WORTH_TIMING):
            return _UNTIMED
        return self._timed(device, size, share)

    @contextlib.contextmanager
    def _timed(self, device: Device, size: int, share: float) -> Iterator[None]:
        with device.timer() as timer:
            yield
        self._running = _Timing(timer, device.event(), size, share)

    def _learn(self) -> None:
        if (running := self._running) and running.end.done:
            self._running = None
            seconds = running.timer.seconds / (running.size * running.share)
            if 2 * running.size >= self._size or seconds < self.seconds_a_token:
                self.seconds_a_token, self._size = seconds, max(self._size, running.size)

    def _within_a_piece(self, tokens: float, most: int) -> int:
        seconds = tokens * self.seconds_a_token
        return most if most * seconds <= PIECE_SECONDS else max(1, int(PIECE_SECONDS / seconds))
