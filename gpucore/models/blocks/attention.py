"""Self-attention, for decoders and encoders alike."""

from typing import Any, Self

import attrs

from gpucore import ops
from gpucore.core.errors import UnsupportedModel
from gpucore.models.blocks.scope import Scope
from gpucore.models.config import Ropes
from gpucore.models.parameters import vector
from gpucore.models.state import Context, KVPages, Packed, Paged, SharedPages
from gpucore.ops import AttentionExtras, Norm, Projection, Rope, Temperature
from gpucore.ops.transformer.linear_pair import ResidualStream


@attrs.frozen(kw_only=True)
class Attention:
    qkv: Projection
    output: Projection
    inner_width: int
    state: KVPages | SharedPages | None

    heads: int
    kv_heads: int
    scale: float
    q_norm: Norm | None
    k_norm: Norm | None
    extras: AttentionExtras | None

    # The mask, and how a token's position counts.
    causal: bool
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
        v_norm: bool = False,
        keys_as_values: bool = False,
        shares: int | None = None,
        output_gate: bool = False,
        sinks: bool = False,
        temperature: Temperature | None = None,
    ) -> Self:
        """It computes `post_norm(x + branch_norm(attention(norm(x))))`, with those norms that are named.

        The options from `v_norm` on are a decoder's, as in `AttentionExtras`. With `keys_as_values` there is no
        attn_v. A layer that `shares` the cache of an earlier one, by its number, has no attn_k either.
        """
        about = scope.architecture
        extras = AttentionExtras(
            parts="q" if shares is not None else "qk" if keys_as_values else "qkv",
            gated=output_gate,
            v_norm_epsilon=about.epsilon if v_norm and shares is None else None,
            sinks=vector(f"blk.{scope.layer}.attn_sinks.weight", about.heads) if sinks else None,
            temperature=temperature,
        )
        plain = extras == AttentionExtras()
        # What the two attention ops lack.
        if about.causal and relative_bias:
            raise UnsupportedModel(f"{about.name}: gpucore's causal attention takes no relative bias")
        if not about.causal and not plain:
            raise UnsupportedModel(f"{about.name}: gpucore's encoders have none of the `AttentionExtras`")
        queries, keys = about.heads * about.head_size, about.kv_heads * about.head_size
        rows = {"attn_q": 2 * queries if output_gate else queries} | {f"attn_{part}": keys for part in extras.parts[1:]}
        pages = KVPages(about.kv_heads, about.head_size, scope.window) if shares is None else SharedPages(shares)
        return cls(
            # BERT's products are fastest as one. A decoder's keep their own quantisation.
            qkv=scope.projection(
                rows, about.width, about.qkv_biases, stacked=about.layer_norm and not about.causal, norm=norm
            ),
            output=scope.projection(
                {"attn_output": about.width}, queries, about.output_biases, branch_norm=branch_norm, post_norm=post_norm
            ),
            inner_width=sum(rows.values()),
            state=pages if about.causal else None,
            heads=about.heads,
            kv_heads=about.kv_heads,
            scale=about.attention_scale,
            q_norm=scope.norm("attn_q_norm", about.head_size) if qk_norm else None,
            k_norm=scope.norm("attn_k_norm", about.head_size) if qk_norm and shares is None else None,
            extras=None if plain else extras,
            causal=about.causal,
            window=scope.window,
            rope=None if ropes is None else ropes.sliding if scope.window else ropes.full,
            relative_bias=relative_bias,
        )

    def __call__(self, x: ResidualStream, context: Context) -> None:
        qkv = x.project(self.qkv, out=context.inner.get(self.inner_width))
        both = {
            "scale": self.scale,
            "window": self.window,
            "rope": self.rope,
            "q_norm": self.q_norm,
            "k_norm": self.k_norm,
        }
        if isinstance(context, Packed):
            assert self.extras is None
            heads = {"heads": self.heads, "kv_heads": self.kv_heads, "causal": self.causal, "bias": self.relative_bias}
            attended = ops.encoder_attention(qkv, context.spans, **heads, **both, out=context.attended)
        else:
            assert isinstance(context, Paged)
            attended = ops.attention(qkv, context.cache, context.batch, **both, extras=self.extras)
        x.add(self.output, attended)
