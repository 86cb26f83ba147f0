"""An embedding whose table lies in the host's memory."""

from functools import partial

import attrs

from gpucore import ops
from gpucore.core.graph import on_host
from gpucore.core.tensor import Tensor
from gpucore.models.blocks import TokenEmbedding
from gpucore.models.offload.handover import Handover, alias


@attrs.frozen
class OffloadedEmbedding(TokenEmbedding):
    handover: Handover

    def __call__(self, ids: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        x = ids.device.empty((len(ids), self.words.shape[1]), name="embeddings") if out is None else out
        if len(ids) > self.handover.most_tokens:
            on_host(ids.device, partial(self._by_copies, ids, alias(x)))
        else:
            self._by_mailboxes(ids, x)
        return x

    def _by_copies(self, ids: Tensor, x: Tensor) -> None:
        x.write(ops.lookup(ids.to(self.words.parts[0].device), self.words, self.scale).view())

    def _by_mailboxes(self, ids: Tensor, x: Tensor) -> None:
        handover, rows = self.handover, len(ids)
        handover.token_ids.copy(ids.reshape(rows, 1))
        handover.sent()
        arrived, outputs = handover.token_ids.on_host[:rows].reshape(rows), handover.outputs.on_host[:rows]
        x.copy_from(handover.result(rows, partial(ops.lookup, arrived, self.words, self.scale, out=outputs)))
