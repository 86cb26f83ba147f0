"""A model's first step, from token ids to the residual stream."""

from typing import Any, Self

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.models.architecture import Architecture
from gpucore.models.blocks.scope import Scope
from gpucore.models.parameters import Computed, Matrix, Presence, Stored
from gpucore.ops import Norm


@attrs.frozen
class TokenEmbedding:
    """Each token's row of a table. Positions come in later, through rope."""

    words: Any
    scale: float

    @classmethod
    def declare(cls, architecture: Architecture) -> Self:
        return cls(Matrix((_words(architecture),)), architecture.embedding_scale)

    def __call__(self, ids: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        x: Tensor = ops.lookup(ids, self.words, self.scale, out=out)
        return x


@attrs.frozen
class SummedEmbedding:
    """BERT's: the norm of a token's row plus its position's and its type's."""

    words: Any
    places: Any  # a row for each position, with the first token type's embedding added in
    norm: Norm
    padding_id: int | None  # where set, positions count on from it, and that token keeps it as its position
    second_type: int = 0  # what to add to the position of a token that has the second type

    @classmethod
    def declare(cls, architecture: Architecture, *, token_types: Presence, padding_id: int | None = None) -> Self:
        places = Stored("position_embd.weight", (architecture.trained_context, architecture.width))
        types = Stored("token_types.weight", (None, architecture.width), token_types == "optional")
        parts = (places,) if token_types == "none" else (places, types)
        summed = Computed(parts, lambda places, types=None: places if types is None else places + types[0])
        norm = Scope(architecture).norm("token_embd_norm")
        return cls(Matrix((_words(architecture),), plain=True), summed, norm, padding_id)

    @classmethod
    def without_positions(cls, architecture: Architecture, *, token_types: Presence) -> Self:
        """For a model with rope. Its table has one row, which is the nearest to every position."""
        types = Stored("token_types.weight", (None, architecture.width), token_types == "optional")

        def row(types: Array | None = None) -> Array:
            return np.zeros((1, architecture.width)) if types is None else types[:1]

        places = Computed(() if token_types == "none" else (types,), row, "token type")
        return attrs.evolve(cls.declare(architecture, token_types=token_types), places=places)

    def with_two_types(self) -> Self:
        """As it is declared for pairs of texts. The rows for the second type follow those for the first."""
        first: Computed = self.places
        if len(first.parts) < 2:  # it has no table of types
            return self

        def both(places: Array, types: Array | None) -> Array:
            kinds = np.zeros((1, 1), np.float32) if types is None else types[:2]
            return np.vstack([places + kinds[0], places + kinds[-1]])

        return attrs.evolve(self, places=Computed(first.parts, both), second_type=first.parts[0].shape[0] or 0)

    def __call__(self, ids: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        dtype = self.places.dtype if out is None else out.dtype
        x: Tensor = ops.embedding_sum(ids, positions, self.words, self.places, self.norm, dtype, out=out)
        return x


def _words(architecture: Architecture) -> Stored:
    twin = "output.weight" if architecture.tied_embeddings else ""
    return Stored("token_embd.weight", (architecture.vocabulary, architecture.width), twin=twin)
