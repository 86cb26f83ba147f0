"""Multi-token prediction (MTP): one more layer, which guesses the token after next, and so can draft."""

import dataclasses
from typing import Any, Self

import attrs

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.models.blocks import LMHead, Scope
from gpucore.models.checkpoint import Tensors
from gpucore.models.model import Layer, Model
from gpucore.models.parameters import Computed, Matrix, Stored
from gpucore.models.state import KVPages, Paged, Recurrent, RecurrentState, State
from gpucore.ops import Norm, Projection
from gpucore.ops.dispatch.operands import transform
from gpucore.ops.transformer.linear_pair import ResidualStream
from gpucore.ops.transformer.with_previous import with_previous


@attrs.frozen(kw_only=True)
class ModelWithMTP(Model):
    """The extra layer sees each token beside the final hidden state of the one before, and gives the next one's logits.

    When it drafts, its own output stands in for that hidden state.
    """

    token_norm: Norm
    hidden_norm: Norm
    join: Projection
    layer: Layer
    mtp_head: LMHead

    @classmethod
    def extend(cls, model: Model, tensors: Tensors) -> Self | None:
        """None unless the files have such a layer. It is like the model's last one with attention."""
        about = model.architecture
        tensors.name_mtp_as_layer(about.layers)
        scope = Scope(about, about.layers)
        attending = [index for index, state in enumerate(model.states) if isinstance(state, KVPages)]
        if not attending or not tensors.find(Stored(scope.name("nextn.enorm"), (about.width,), optional=True)):
            return None
        assert model.lm_head
        head = attrs.evolve(model.lm_head.projection, norm=scope.norm("nextn.shared_head_norm"))
        return cls(
            **attrs.asdict(model, recurse=False),
            token_norm=scope.norm("nextn.enorm"),
            hidden_norm=scope.norm("nextn.hnorm"),
            join=scope.projection({"nextn.eh_proj": about.width}, 2 * about.width, "none"),
            layer=_moved(model.layers[attending[-1]], f"blk.{attending[-1]}.", f"blk.{about.layers}."),
            mtp_head=attrs.evolve(model.lm_head, projection=head),
        )

    @property
    def states(self) -> list[State | None]:
        """After the layers' own: the last hidden state, and the extra layer's pages."""
        return [*super().states, RecurrentState(((self.architecture.width,),)), self.layer.mixer.state]

    @property
    def embedding_with_head(self) -> bool:
        return True

    def follow(self, ids: Tensor, x: Tensor, last: Recurrent, pages: Paged) -> None:
        """Keep the extra layer's cache up to date with a pass, whose layers gave `x`."""
        assert self.lm_head
        stream = self._stream(ids, self._carried(x, self.lm_head), last)
        self.layer.mixer(stream, pages)

    def draft(self, ids: Tensor, last: Recurrent, pages: Paged, out: Tensor) -> Tensor:
        """The logits of a step that runs only the extra layer."""
        stream = self._stream(ids, None, last)
        self.layer.mixer(stream, pages)
        self.layer.feed_forward(stream, pages)
        x = stream.tensor()
        with_previous(x, self._carried(x, self.mtp_head), *last.state, last.batch, last.slots)  # only to save it
        return self.mtp_head(x, out)

    def _stream(self, ids: Tensor, carried: Tensor | None, last: Recurrent) -> ResidualStream:
        tokens = ops.norm(self.embedding(ids, last.batch.positions), self.token_norm)
        both = with_previous(tokens, tokens if carried is None else carried, *last.state, last.batch, last.slots)
        return ResidualStream(self.join(both))

    def _carried(self, x: Tensor, head: LMHead) -> Tensor:
        carried: Tensor = ops.norm(ops.norm(x, head.projection.norm), self.hidden_norm)
        return carried


def _moved(declared: Layer, old: str, new: str) -> Layer:
    """With placeholders for another layer's tensors."""
    copies: dict[Matrix | Computed, Any] = {}

    def renamed(part: Stored) -> Stored:
        return part._replace(name=part.name.replace(old, new), otherwise=tuple(map(renamed, part.otherwise)))

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Matrix | Computed) or not any(old in part.name for part in leaf.parts):
            return leaf
        return copies.setdefault(leaf, dataclasses.replace(leaf, parts=tuple(map(renamed, leaf.parts))))

    layer: Layer = transform(declared, moved)
    return layer
