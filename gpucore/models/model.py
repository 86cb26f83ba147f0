"""A model, and its forward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import attrs

from gpucore.core.dtypes import DType
from gpucore.core.tensor import Tensor
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Attention, LayerEnd, LayerInputs, LMHead, Scope, SummedEmbedding, TokenEmbedding
from gpucore.models.state import Context, KVPages, SharedPages, State
from gpucore.ops.transformer.linear_pair import ResidualStream


class Block(Protocol):
    """One branch off the residual stream."""

    @property
    def state(self) -> State | None:
        """What it keeps of each sequence."""

    @property
    def inner_width(self) -> int:
        """How many values a token has within it, which is the scratch that it needs."""

    def __call__(self, x: ResidualStream, context: Context) -> None:
        """Queue its work, which adds to `x`."""


class Layer(NamedTuple):
    mixer: Block  # across tokens: attention
    feed_forward: Block  # within each
    end: LayerEnd | None = None


@attrs.frozen
class Model:
    """As a family declares it, it holds placeholders and tells its sizes. Once it is loaded it also runs."""

    architecture: Architecture
    embedding: TokenEmbedding | SummedEmbedding
    layers: Sequence[Layer]
    lm_head: LMHead | None = None
    layer_inputs: LayerInputs | None = None

    @classmethod
    def decoder(cls, architecture: Architecture, layer: Callable[[Scope], Layer]) -> Self:
        """The usual embedding and head, round the layers that `layer` declares."""
        embedding = TokenEmbedding.declare(architecture)
        layers = [layer(Scope(architecture.of_layer(index), index)) for index in range(architecture.layers)]
        return cls(architecture, embedding, layers, LMHead.declare(architecture, embedding))

    @property
    def states(self) -> list[State | None]:
        """What each layer of a decoder keeps."""
        return [layer.mixer.state for layer in self.layers]

    @property
    def inner_widths(self) -> set[int]:
        return {block.inner_width for layer in self.layers for block in (layer.mixer, layer.feed_forward)}

    @property
    def carried_width(self) -> int:
        """How many values a token has from the first layer to the last."""
        return self.architecture.width + (self.layer_inputs.layers * self.layer_inputs.size if self.layer_inputs else 0)

    @property
    def blocks(self) -> range:
        """Two to a layer. A pass can pause between any, where it holds only `x` and `inputs`."""
        return range(2 * len(self.layers))

    @property
    def tied(self) -> bool:
        """Whether the head multiplies by the embedding's table."""
        return self.lm_head is not None and self.lm_head.projection.weights[0] is self.embedding.words

    @property
    def embedding_with_head(self) -> bool:
        """Whether a split model's last part has the embedding, because it needs the table too. Else the first has."""
        return self.tied

    @property
    def cuts(self) -> list[int]:
        """The layers at which a device's part may start. Layers that share a cache stay together."""
        sharing = [(state.layer, index) for index, state in enumerate(self.states) if isinstance(state, SharedPages)]
        return [cut for cut in range(len(self.layers)) if not any(owner < cut <= reader for owner, reader in sharing)]

    def with_cache(self, dtype: DType) -> Self:
        """With its keys and values kept in that type."""

        def changed(layer: Layer) -> Layer:
            mixer = layer.mixer
            if isinstance(mixer, Attention) and isinstance(mixer.state, KVPages):
                return layer._replace(mixer=attrs.evolve(mixer, state=attrs.evolve(mixer.state, dtype=dtype)))
            return layer

        return attrs.evolve(self, layers=list(map(changed, self.layers)))

    def states_of(self, layers: range) -> list[State | None]:
        """Any that belong to no layer go with the last."""
        return self.states[layers.start : layers.stop if layers.stop < len(self.layers) else None]

    def part(self, layers: range) -> list[Any]:
        """What a device holds to run these layers: they, then whatever comes before the first or after the last."""
        return [self.layers[layers.start : layers.stop], *(getattr(self, name) for name in self._beside(layers))]

    def with_part(self, layers: range, part: Sequence[Any]) -> Self:
        """With such a part in place of its own."""
        own, *others = part
        changes = dict(zip(self._beside(layers), others, strict=True))
        return attrs.evolve(self, layers=(*self.layers[: layers.start], *own, *self.layers[layers.stop :]), **changes)

    def forward(self, x: Tensor, contexts: Sequence[Context], blocks: range, inputs: Tensor | None = None) -> Tensor:
        """Queue some blocks over x [tokens, width], which they may overwrite. Each layer has its own context.

        `inputs` is what `layer_inputs` gave, in a model that has those.
        """
        stream = ResidualStream(x)
        for block in blocks:
            index, second = divmod(block, 2)
            layer = self.layers[index]
            (layer.feed_forward if second else layer.mixer)(stream, contexts[index])
            if second and layer.end:
                layer.end(stream, inputs)
        return stream.tensor()

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """[rows, vocabulary], for some rows of what a decoder's `forward` gave."""
        assert self.lm_head
        return self.lm_head(x, out)

    def _beside(self, layers: range) -> list[str]:
        names = (name for name in attrs.fields_dict(type(self)) if name not in ("architecture", "layers"))
        first, last = layers.start == 0, layers.stop == len(self.layers)
        with_first = ["layer_inputs"] if self.embedding_with_head else ["embedding", "layer_inputs"]
        return [name for name in names if (first if name in with_first else last)]
