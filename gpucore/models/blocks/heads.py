"""A decoder's last step, from the residual stream to logits."""

from typing import Any, Self

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.models.architecture import Architecture
from gpucore.models.blocks.embeddings import TokenEmbedding
from gpucore.models.blocks.scope import Scope
from gpucore.models.parameters import Computed, Matrix, Stored
from gpucore.ops import Projection

_NEVER = -1e4  # a bias that leaves a token no chance, and its logit finite


@attrs.frozen
class LMHead:
    """The logits of the next token, [rows, vocabulary]."""

    projection: Projection  # with a soft cap, its norm divides by that and it ends in tanh
    soft_cap: float  # 0 for none

    @classmethod
    def declare(cls, architecture: Architecture, embedding: TokenEmbedding) -> Self:
        """A model with tied embeddings may still hold a matrix of its own, which then counts."""
        cap, shape = architecture.logit_cap, (architecture.vocabulary, architecture.width)
        stored = Stored("output.weight", shape, optional=architecture.tied_embeddings)
        weight: Any = Matrix((stored,), tied_to=embedding.words)
        norm = Scope(architecture).norm("output_norm", divisor=architecture.logit_divisor * (cap or 1))
        ids = architecture.suppressed
        bias = Computed((), lambda: _NEVER * np.isin(np.arange(shape[0]), ids), "suppressed tokens") if ids else None
        return cls(Projection((weight,), norm, bias, activation="tanh" if cap else None), cap)

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        self.projection(x, out=out)
        if self.soft_cap:
            ops.multiply(out, self.soft_cap, out=out)
        return out
