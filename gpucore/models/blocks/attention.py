"""Self-attention, for decoders and encoders alike."""

from typing import Any, Self

import attrs

from gpucore import ops
from gpucore.core.errors import UnsupportedModel
from gpucore.models.blocks.scope import Scope
from gpucore.models.config import Ropes
from gpucore.models.state import Context, KVPages, Packed
from gpucore.ops import Norm, Projection, Rope
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen(kw_only=True)
class Attention:
    qkv: Projection
    output: Projection
    inner_width: int
    state: KVPages | None

    heads: int
    scale: float
    q_norm: Norm | None
    k_norm: Norm | None

    # The mask, and how a token's position counts.
    window: int  # 0 for none
    rope: Rope | None
    relative_bias: Any

    @classmethod
    def declare(
        cls,
        scope: Scope,
        ropes: Ropes | None = None,
        *,
        norm: str | None = None,
        branch_norm: str | None = None,
        post_norm: str | None = None,
        qk_norm: bool = False,
        relative_bias: Any = None,
    ) -> Self:
        """It computes `post_norm(x + branch_norm(attention(norm(x))))`, with those norms that are named."""
        about = scope.architecture
        # What the two attention ops lack.
        if about.causal and (relative_bias or not ropes):
            raise UnsupportedModel(f"{about.name}: gpucore's causal attention takes rope, and no relative bias")
        if not about.causal and (ropes or qk_norm or scope.window):
            raise UnsupportedModel(f"{about.name}: gpucore's encoders have no rope, QK norm or window")
        queries, keys = about.heads * about.head_size, about.kv_heads * about.head_size
        rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        return cls(
            # An encoder's products are large, and fastest as one. A decoder's keep their own quantisation.
            qkv=scope.projection(rows, about.width, about.qkv_biases, stacked=not about.causal, norm=norm),
            output=scope.projection(
                {"attn_output": about.width}, queries, about.output_biases, branch_norm=branch_norm, post_norm=post_norm
            ),
            inner_width=sum(rows.values()),
            state=KVPages(about.kv_heads, about.head_size, scope.window) if about.causal else None,
            heads=about.heads,
            scale=about.attention_scale,
            q_norm=scope.norm("attn_q_norm", about.head_size) if qk_norm else None,
            k_norm=scope.norm("attn_k_norm", about.head_size) if qk_norm else None,
            window=scope.window,
            rope=None if ropes is None else ropes.sliding if scope.window else ropes.full,
            relative_bias=relative_bias,
        )

    def __call__(self, x: ResidualStream, context: Context) -> None:
        qkv = x.project(self.qkv, out=context.inner.get(self.inner_width))
        if isinstance(context, Packed):
            attended = ops.encoder_attention(qkv, context.spans, self.heads, self.relative_bias, out=context.attended)
        else:
            attended = ops.attention(
                qkv,
                context.cache,
                context.batch,
                self.rope,
                scale=self.scale,
                window=self.window,
                q_norm=self.q_norm,
                k_norm=self.k_norm,
            )
        x.add(self.output, attended)
