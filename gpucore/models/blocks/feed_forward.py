"""The dense feed-forward network (MLP), gated or not."""

from typing import Self

import attrs

from gpucore.models.blocks.scope import Scope
from gpucore.models.state import Context
from gpucore.ops import Projection
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen
class FeedForward:
    up: Projection  # with the activation, and the gate if there is one
    down: Projection
    inner_width: int

    state = None

    @classmethod
    def declare(
        cls,
        scope: Scope,
        *,
        gated: bool = True,
        norm: str | None = None,
        branch_norm: str | None = None,
        post_norm: str | None = None,
    ) -> Self:
        """It computes `post_norm(x + branch_norm(down(up(norm(x)))))`, with those norms that are named."""
        about = scope.architecture
        width, inner, biases = about.width, about.feed_forward, about.feed_forward_biases
        rows = {"ffn_gate": inner, "ffn_up": inner} if gated else {"ffn_up": inner}
        up = scope.projection(rows, width, biases, activation=about.activation, gated=gated, norm=norm)
        down = scope.projection({"ffn_down": width}, inner, biases, branch_norm=branch_norm, post_norm=post_norm)
        return cls(up, down, inner)

    def __call__(self, x: ResidualStream, context: Context) -> None:
        inner = x.project(self.up, out=context.inner.get(self.inner_width))
        x.add(self.down, inner)
