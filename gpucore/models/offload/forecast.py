"""Guesses a token's experts one layer early, so that the host can fetch them while the device runs the attention."""

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.models.offload.handover import Mailbox
from gpucore.ops import Experts, Router


class Forecast:
    """A layer changes the residual stream little, so a router makes much the same choice one layer early.

    The host does not wait for a guess: one that is wrong or late costs only time.
    """

    def __init__(self, router: Router, experts: Experts, guesses: Mailbox) -> None:
        self._router, self._experts, self._guesses = router, experts, guesses

    def guess(self, x: Tensor) -> None:
        """On the device, for one token."""
        ids = self._guesses.on_device(1)
        ops.route(x, self._router, out=(ids, x.device.empty(ids.shape, name="guessed scores")))
        self._guesses.send(ids)

    def prefetch(self) -> None:
        """On the host."""
        ops.prefetch_experts(self._experts, self._guesses.on_host)
