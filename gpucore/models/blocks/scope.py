"""Declaring the norms and products that blocks are made of."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.models.architecture import Architecture
from gpucore.models.parameters import Computed, Matrix, Presence, Stored
from gpucore.ops import Norm, Projection


@attrs.frozen
class Scope:
    """Names tensors within one layer, or with no layer those of the whole model."""

    architecture: Architecture
    layer: int | None = None

    @property
    def window(self) -> int:
        return 0 if self.layer is None else self.architecture.windows[self.layer]

    @property
    def index(self) -> int:
        """The layer's number, for a scope that has one."""
        assert self.layer is not None
        return self.layer

    @property
    def recurrent(self) -> bool:
        return self.architecture.recurrent[self.index]

    def having(self, **changes: Any) -> Self:
        """The same layer, with other sizes or options."""
        return attrs.evolve(self, architecture=attrs.evolve(self.architecture, **changes))

    def name(self, tensor: str, part: str = "weight") -> str:
        return f"{tensor}.{part}" if self.layer is None else f"blk.{self.layer}.{tensor}.{part}"

    def norm(self, name: str, size: int | None = None, *, divisor: float = 1) -> Norm:
        """It is as wide as the model unless it has a `size`."""
        about, size = self.architecture, size or self.architecture.width

        def adjusted(weight: Array) -> Array:
            return (weight + about.norm_offset if about.norm_offset else weight) / divisor

        weight = Computed((Stored(self.name(name), (size,)),), adjusted)
        bias = self._bias({name: size}, about.norm_biases if about.layer_norm else "none")
        return Norm(weight, bias, about.epsilon, centered=about.layer_norm)

    def projection(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        biases: Presence,
        *,
        stacked: bool = False,
        activation: str | None = None,
        gated: bool = False,
        **norms: str | None,
    ) -> Projection:
        """The products with some matrices, side by side. `outputs` has each one's name and rows.

        `stacked` makes one matrix of them. `norms` are the names of its `norm`, `branch_norm` and `post_norm`.
        """
        parts = tuple(Stored(self.name(name), (rows, inputs)) for name, rows in outputs.items())
        if fused := self.architecture.fused.get(next(iter(outputs))):
            rows = sum(outputs.values())
            outputs, whole = {fused: rows}, Stored(self.name(fused), (rows, inputs))
            halves = range(rows // 2), range(rows // 2, rows)
            parts = tuple(whole._replace(rows=half) for half in halves) if gated else (whole,)
        weights: Any = (Matrix(parts),) if stacked else tuple(Matrix((part,)) for part in parts)
        declared: dict[str, Any] = {place: self.norm(name) for place, name in norms.items() if name}
        return Projection(weights, bias=self._bias(outputs, biases), activation=activation, gated=gated, **declared)

    def _bias(self, outputs: Mapping[str, int], biases: Presence) -> Computed | None:
        def joined(*parts: Array | None) -> Array | None:
            if all(part is None for part in parts):
                return None
            pairs = zip(parts, outputs.values(), strict=True)
            return np.concatenate([np.zeros(rows) if part is None else part for part, rows in pairs])

        parts = (Stored(self.name(name, "bias"), (rows,), biases == "optional") for name, rows in outputs.items())
        return None if biases == "none" else Computed(tuple(parts), joined)
