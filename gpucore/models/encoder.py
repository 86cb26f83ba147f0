"""What a model has beyond its layers when it reads whole texts: a last norm, and the steps that follow pooling."""

from collections.abc import Callable
from typing import NamedTuple, Self

import attrs

from gpucore.models.architecture import Architecture
from gpucore.models.blocks import Scope
from gpucore.models.model import Model
from gpucore.ops import Norm, Projection


class Step(NamedTuple):
    """A product or a norm that follows pooling."""

    declared: Projection | Norm
    outputs: int
    folder: str | None = None  # that holds its weights, unless they are among the encoder's


class Classifier(NamedTuple):
    """How a cross-encoder gets from its tokens to a logit for each label."""

    pooling: str
    steps: tuple[Step, ...]

    @classmethod
    def declare(
        cls, architecture: Architecture, labels: int, *, hidden: str, output: str, activation: str = "tanh"
    ) -> Self:
        """BERT's: two products on the first token. `hidden` and `output` name their tensors."""
        scope, width = Scope(architecture), architecture.width
        first = scope.projection({hidden: width}, width, "required", activation=activation)
        return cls("first", (Step(first, width), Step(scope.projection({output: labels}, width, "required"), labels)))


@attrs.frozen
class EncoderModel(Model):
    """A model as `Embedder` and `Reranker` run it."""

    final_norm: Norm | None = None  # of each token, where the layers leave the residual stream without one
    classifier: Callable[[int], Classifier] | None = None  # declares it for a number of labels
    dense: Callable[[], tuple[Step, ...]] = tuple  # declares the Dense modules that a GGUF file holds
    longest: int = 0  # the most tokens in a text, where that is not the trained context
    takes_float16: bool = True


def two_sided(width: int) -> int:
    """The ops' window for one that reaches `width // 2` tokens to either side."""
    return width // 2 + 1
