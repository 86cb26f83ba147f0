"""Offloaded blocks: the host multiplies a few tokens, and for more the weights are streamed to the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import attrs

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.graph import on_host
from gpucore.core.tensor import Tensor
from gpucore.models.blocks import FeedForward, MixtureOfExperts, TokenEmbedding
from gpucore.models.model import Block, Model
from gpucore.models.offload.embedding import OffloadedEmbedding
from gpucore.models.offload.forecast import Forecast
from gpucore.models.offload.handover import Handover, alias
from gpucore.models.offload.streaming import Streamer
from gpucore.models.parameters import Matrix
from gpucore.models.state import Context
from gpucore.ops import Experts, Norm, Projection, Weight
from gpucore.ops.dispatch.operands import leaves, transform
from gpucore.ops.transformer.linear_pair import ResidualStream, scale_in_place

# The host takes as long to multiply a matrix by so many tokens as the bus takes to carry it.
_TOKENS_A_MATRIX = 16

Bulk: TypeAlias = Experts | tuple[Projection, Projection]


class Bulks(NamedTuple):
    """All that the host holds for one device."""

    blocks: Sequence[Bulk]
    embedding: TokenEmbedding | None  # a token reads only one row of it, so it is the first to go

    @classmethod
    def of(cls, model: Model, layers: range, offloaded: range) -> Self:
        """For a device that runs `layers`."""
        blocks, embedding = [_bulk_of(model.layers[index].feed_forward) for index in offloaded], model.embedding
        assert isinstance(embedding, TokenEmbedding)
        return cls(blocks, embedding if offloaded and not model.tied and embedding in model.part(layers) else None)


def _bulk_of(block: Block) -> Bulk:
    """What the host holds of a feed-forward block: the large matrices, and their biases."""
    if isinstance(block, MixtureOfExperts):
        return attrs.evolve(block.experts, norm=None)
    assert isinstance(block, FeedForward)
    return attrs.evolve(block.up, norm=None), attrs.evolve(block.down, branch_norm=None)


@attrs.frozen
class Offloaded:
    block: FeedForward | MixtureOfExperts  # on the device, but with placeholders for the matrices of its bulk
    bulk: Bulk  # on the host
    handover: Handover
    streamer: Streamer
    first: int  # the number of its first weight in the streamer
    forecast: Forecast | None  # for the next block

    state = None

    @property
    def inner_width(self) -> int:
        return self.block.inner_width

    @property
    def share_read(self) -> float:
        """Of its bulk, by one token."""
        return _share_read(self.block)

    def __call__(self, x: ResidualStream, context: Context) -> None:
        stream = x.tensor()
        if len(stream) > tokens_on_host(self.block):
            on_host(stream.device, partial(self._streamed, alias(stream), context))
        elif isinstance(self.block, MixtureOfExperts):
            self._experts_on_host(stream, self.block)
        else:
            self._dense_on_host(stream, self.block)

    def _streamed(self, x: Tensor, context: Context) -> None:
        matrices = [leaf for leaf in leaves(self.block) if isinstance(leaf, Matrix)]
        numbers = range(self.first, self.first + len(matrices))
        # In a traceback, a comprehension's closure would keep the weights alive.
        fetched = dict(zip(matrices, map(self.streamer.fetch, numbers), strict=True))
        stream = ResidualStream(x)
        transform(self.block, lambda leaf: fetched[leaf] if isinstance(leaf, Matrix) else leaf)(stream, context)
        stream.tensor()

    def _dense_on_host(self, x: Tensor, block: FeedForward) -> None:
        handover, rows = self.handover, len(x)
        inputs, outputs = handover.inputs.on_host[:rows], handover.outputs.on_host[:rows]
        self._send(x, block.up.norm)
        y = handover.result(rows, partial(self._multiply, inputs, outputs))
        ops.add(x, _normed(y, block.down.branch_norm), out=x)

    def _multiply(self, inputs: Tensor, outputs: Tensor) -> None:
        assert isinstance(self.bulk, tuple)
        up, down = self.bulk
        down(up(inputs), out=outputs)

    def _experts_on_host(self, x: Tensor, block: MixtureOfExperts) -> None:
        """As `ops.moe`. The device computes any shared expert meanwhile."""
        handover, rows = self.handover, len(x)
        chosen = ops.route(x, block.router, out=(handover.ids.on_device(rows), handover.scores.on_device(rows)))
        handover.ids.send(chosen[0])
        handover.scores.send(chosen[1])
        self._send(x, block.experts.norm)

        shared = block.shared(x, None if block.branch_norm else x) if block.shared else None
        forecast = self.forecast if rows == 1 else None
        if forecast:
            forecast.guess(x)
        y = handover.result(rows, partial(self._mix, rows, forecast))
        y = _normed(y, block.routed_norm)
        if block.branch_norm:
            y = ops.norm(y if shared is None else ops.add(y, shared), block.branch_norm)
        scale_in_place(ops.add(x, y, out=x), block.scale)

    def _mix(self, rows: int, forecast: Forecast | None) -> None:
        mailboxes = self.handover.inputs, self.handover.ids, self.handover.scores, self.handover.outputs
        inputs, ids, scores, outputs = (mailbox.on_host[:rows] for mailbox in mailboxes)
        ops.mix_experts(inputs, self.bulk, ids, scores, out=outputs)
        if forecast:
            forecast.prefetch()

    def _send(self, x: Tensor, norm: Norm | None) -> None:
        inputs = self.handover.inputs
        inputs.send(ops.norm(x, norm, out=inputs.on_device(len(x))))
        self.handover.sent()


def offload(model: Model, layers: range, bulks: Bulks, device: Device, host: Device) -> Model:
    """Join the feed-forward blocks of some layers, which are on `device`, to their bulks on `host`."""
    blocks: list[Any] = [model.layers[index].feed_forward for index in layers]
    top_k = max(block.sizes.top_k if isinstance(block, MixtureOfExperts) else 1 for block in blocks)
    handover = Handover(device, host, max(map(tokens_on_host, blocks)), model.architecture.width, top_k)
    streamer = Streamer(device, [weight for bulk in bulks.blocks for weight in _weights(bulk)])
    forecasts = {
        index - 1: Forecast(block.router, bulk, handover.guesses)
        for index, block, bulk in zip(layers, blocks, bulks.blocks, strict=True)
        if isinstance(bulk, Experts)
    }
    joined, first = list(model.layers), 0
    for index, block, bulk in zip(layers, blocks, bulks.blocks, strict=True):
        offloaded = Offloaded(block, bulk, handover, streamer, first, forecasts.get(index))
        joined[index] = joined[index]._replace(feed_forward=offloaded)
        first += len(_weights(bulk))
    embedding = bulks.embedding and OffloadedEmbedding(bulks.embedding.words, bulks.embedding.scale, handover)
    return attrs.evolve(model, layers=tuple(joined), embedding=embedding or model.embedding)


def _weights(bulk: Bulk) -> tuple[Weight, ...]:
    """In the order of their placeholders in the block."""
    return bulk.weights if isinstance(bulk, Experts) else bulk[0].weights + bulk[1].weights


def tokens_on_host(block: Block) -> int:
    """The most that the host multiplies itself."""
    return round(_TOKENS_A_MATRIX / _share_read(block))


def _share_read(block: Block) -> float:
    return block.sizes.top_k / block.sizes.count if isinstance(block, MixtureOfExperts) else 1


def _normed(y: Tensor, norm: Norm | None) -> Tensor:
    normed: Tensor = ops.norm(y, norm) if norm else y
    return normed
