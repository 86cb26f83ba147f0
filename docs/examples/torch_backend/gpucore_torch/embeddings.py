"""The ops that a BERT-style embedder needs, for weights that are not quantised."""

import functools

import torch
from torch.nn import functional

from gpucore import DType, Tensor, ops
from gpucore_torch.device import implements, matrix, view

ACTIVATIONS = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
}


def normalized(x: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    function = functional.layer_norm if norm.centered else functional.rms_norm
    y = function(x, x.shape[-1:], view(norm.weight), eps=norm.epsilon)
    return y if norm.bias is None else y + view(norm.bias)


@implements(ops.norm)
def norm(x: Tensor, norm: ops.Norm) -> torch.Tensor:
    return normalized(view(x).float(), norm)


@implements(ops.embedding_sum)
def embedding_sum(
    ids: Tensor, positions: Tensor, words: Tensor, places: Tensor, norm: ops.Norm, dtype: DType
) -> torch.Tensor:
    def rows(table: Tensor, indices: Tensor) -> torch.Tensor:
        return view(table)[view(indices).clamp(0, len(table) - 1)].float()

    return normalized(rows(words, ids) + rows(places, positions), norm)


@implements(ops.linear, when=lambda call: not any(weight.dtype.quantized for weight in call.weights))
def linear(
    x: Tensor,
    weights: tuple[ops.Weight, ...],
    *,
    norm: ops.Norm | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    branch_norm: ops.Norm | None,
    residual: Tensor | None,
    post_norm: ops.Norm | None,
) -> torch.Tensor:
    inputs = normalized(view(x).float(), norm)
    y = torch.hstack([inputs @ matrix(weight).float().T for weight in weights])
    if bias is not None:
        y += view(bias)
    if gated:
        gate, up = y.tensor_split(2, dim=1)
        y = ACTIVATIONS[activation](gate) * up
    else:
        y = ACTIVATIONS[activation](y)
    y = normalized(y, branch_norm)
    if residual is not None:
        y += view(residual)
    return normalized(y, post_norm)


# It `supports` none of the op's extensions, so it is never offered a call with rope, a window or a causal mask.
@implements(ops.encoder_attention, when=lambda call: call.bias is None)
def encoder_attention(qkv: Tensor, spans: Tensor, heads: int, bias: None) -> torch.Tensor:
    q, k, v = view(qkv).float().unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
    own = torch.arange(len(qkv), device=q.device)
    first, end = view(spans).long().T
    same_text = (own >= first.minimum(own)[:, None]) & (own < end.maximum(own + 1)[:, None])
    return functional.scaled_dot_product_attention(q, k, v, same_text).transpose(0, 1).flatten(1)


@implements(ops.pool, when=lambda call: call.mode == "mean")
def pool(x: Tensor, spans: Tensor, mode: str) -> torch.Tensor:
    tokens = view(x).float()
    places = torch.arange(len(tokens), device=tokens.device)
    within = ((places >= view(spans)[:, :1]) & (places < view(spans)[:, 1:])).float()
    return within @ tokens / within.sum(1, keepdim=True).clamp(min=1)
