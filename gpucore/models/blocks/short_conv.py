"""LFM2's gated short convolution, which stands in for attention in most of its layers."""

from typing import Any, Self

import attrs

from gpucore import ops
from gpucore.core.errors import UnsupportedModel
from gpucore.models.blocks.scope import Scope
from gpucore.models.config import Config
from gpucore.models.parameters import Computed, Presence, Stored, vector
from gpucore.models.state import Context, Recurrent, RecurrentState
from gpucore.ops import Projection
from gpucore.ops.transformer.convolution import MOST_TAPS
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen(kw_only=True)
class ShortConvolution:
    input: Projection
    taps: Any
    bias: Any
    output: Projection
    inner_width: int
    state: RecurrentState

    @classmethod
    def declare(cls, scope: Scope, config: Config, *, norm: str) -> Self:
        width, length = scope.architecture.width, config.count("shortconv.l_cache")
        biases: Presence = "required" if config.get("conv_bias", bool, False) else "none"
        return cls(
            input=scope.projection({"shortconv.in_proj": 3 * width}, width, biases, norm=norm),
            taps=declare_taps(config, scope.name("shortconv.conv"), length, width),
            bias=None if biases == "none" else vector(scope.name("shortconv.conv", "bias"), width),
            output=scope.projection({"shortconv.out_proj": width}, width, biases),
            inner_width=3 * width,
            state=RecurrentState(((length - 1, width),)),
        )

    def __call__(self, x: ResidualStream, context: Context) -> None:
        assert isinstance(context, Recurrent)
        inputs = x.project(self.input)
        mixed = ops.short_conv(inputs, self.taps, *context.state, context.batch, context.slots, self.bias)
        x.add(self.output, mixed)


def declare_taps(config: Config, name: str, length: int, channels: int) -> Any:
    """A depthwise convolution's weight, as the ops take it."""
    if not 2 <= length <= MOST_TAPS:
        raise UnsupportedModel(f"{config.origin} has a convolution of length {length}; gpucore runs 2 to {MOST_TAPS}")
    return Computed((Stored(name, (channels, length)),), lambda weight: weight.T)
