"""The gated delta net, which stands in for attention in three of every four layers of Qwen3.5."""

from typing import Any, Self

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.errors import FileFormat
from gpucore.models.blocks.scope import Scope
from gpucore.models.blocks.short_conv import declare_taps
from gpucore.models.config import Config
from gpucore.models.parameters import Computed, Matrix, Stored, vector
from gpucore.models.state import Context, Recurrent, RecurrentState
from gpucore.ops import DeltaHeads, DeltaNet, Projection
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen
class GatedDeltaNet:
    input: Projection
    net: DeltaNet
    output: Projection
    inner_width: int
    state: RecurrentState

    @classmethod
    def declare(cls, scope: Scope, config: Config, *, norm: str) -> Self:
        sizes, width, length = _read_sizes(config), scope.architecture.width, config.count("ssm.conv_kernel")
        taps = declare_taps(config, scope.name("ssm_conv1d"), length, sizes.channels)

        def stored(merged: str, **rows: int) -> tuple[Stored, ...]:
            """Newer converters merge two matrices into one tensor."""
            rows = {merged: sum(rows.values())} if config.has_tensor(scope.name(merged)) else rows
            return tuple(Stored(scope.name(name), (count, width)) for name, count in rows.items())

        # The large ones keep their own quantisation. The two small ones are stacked, so that all fit in one launch.
        large = stored("attn_qkv_gate", attn_qkv=sizes.channels, attn_gate=sizes.values)
        small = stored("ssm_beta_alpha", ssm_beta=sizes.heads, ssm_alpha=sizes.heads)
        weights: Any = (*(Matrix((each,)) for each in large), Matrix(small))

        # The converter has worked out the rate from its logarithm, and tiled the heads.
        logged = Stored(f"blk.{scope.layer}.ssm_a", (sizes.heads,))
        rate = Computed((logged,), lambda values: values if config.is_gguf else -np.exp(values))
        alpha_bias = vector(scope.name("ssm_dt", "bias"), sizes.heads)
        head_norm = scope.having(norm_offset=0).norm("ssm_norm", sizes.value_size)
        return cls(
            Projection(weights, scope.norm(norm)),
            DeltaNet(taps, rate, alpha_bias, head_norm, tiled=config.is_gguf),
            scope.projection({"ssm_out": width}, sizes.values, "none"),
            sizes.inputs + sizes.channels,  # a prefill holds the channels before and after their convolution
            RecurrentState(((length - 1, sizes.channels), (sizes.heads, sizes.key_size, sizes.value_size))),
        )

    def __call__(self, x: ResidualStream, context: Context) -> None:
        assert isinstance(context, Recurrent)
        recalled = ops.delta_net(x.project(self.input), self.net, *context.state, context.batch, context.slots)
        x.add(self.output, recalled)


def _read_sizes(config: Config) -> DeltaHeads:
    """GGUF borrows its keys from Mamba."""
    key_heads, heads = config.count("ssm.group_count"), config.count("ssm.time_step_rank")
    values = config.count("ssm.inner_size") if config.is_gguf else heads * config.count("linear_value_head_dim")
    if heads % key_heads or values % heads:
        raise FileFormat(f"{config.origin} cannot have {values} values in {heads} heads over {key_heads} key heads")
    return DeltaHeads(key_heads, config.count("ssm.state_size"), heads, values // heads)
