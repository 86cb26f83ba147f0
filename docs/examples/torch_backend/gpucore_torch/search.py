"""The ops that an `Index` needs. `help(ops.topk.definition)` and so on say exactly what each must do."""

import torch

from gpucore import DType, Tensor, dtypes, ops
from gpucore_torch.device import implements, matrix, view

FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)


@implements(ops.add, when=lambda call: call.a.dtype is dtypes.float32)
def add(a: Tensor, b: Tensor | float) -> torch.Tensor:
    return view(a) + (view(b) if isinstance(b, Tensor) else b)


@implements(ops.multiply, when=lambda call: call.a.dtype is dtypes.float32)
def multiply(a: Tensor, b: Tensor | float) -> torch.Tensor:
    return view(a) * (view(b) if isinstance(b, Tensor) else b)


@implements(ops.cast, when=lambda call: call.x.dtype in FLOATS and dtypes.dtype_of(call.dtype) in FLOATS)
def cast(x: Tensor, dtype: DType) -> torch.Tensor:
    return view(x)  # copying it to the result converts it


@implements(ops.lookup, when=lambda call: call.weight.dtype in FLOATS)
def lookup(ids: Tensor, weight: ops.Weight, scale: float) -> torch.Tensor:
    table, wanted = matrix(weight), view(ids).long()
    known = (wanted >= 0) & (wanted < len(table))
    rows = torch.full((len(wanted), table.shape[1]), torch.nan, device=table.device)
    rows[known] = table[wanted[known]].float() * scale
    return rows


def at_length_one(rows: torch.Tensor) -> torch.Tensor:
    """Dividing by the largest value first keeps the squares from overflowing or vanishing."""
    peak = rows.abs().amax(1, keepdim=True)
    return torch.nn.functional.normalize(rows / peak.where(peak > 0, 1))


@implements(ops.admit_rows)
def admit_rows(x: Tensor, unit: bool, limit: float) -> tuple[torch.Tensor, torch.Tensor]:
    rows = view(x)
    peak = rows.abs().amax(1, keepdim=True)
    faults = torch.where(peak.isfinite(), 2 * ((peak > limit) & (not unit)), 1)
    return (at_length_one(rows) if unit else rows).masked_fill(faults > 0, 0), faults[:, 0]


@implements(ops.similarity)
def similarity(queries: Tensor, vectors: Tensor, metric: str, allowed: Tensor | None) -> torch.Tensor:
    q, x = view(queries), view(vectors)
    if metric == "cosine":
        q, x = at_length_one(q), at_length_one(x)
    scores = -torch.cdist(q, x, compute_mode="donot_use_mm_for_euclid_dist").square() if metric == "l2" else q @ x.T
    if allowed is None:
        return scores
    rows = torch.arange(len(x), device=x.device)
    return scores.masked_fill((view(allowed)[rows // 8] >> rows % 8) & 1 == 0, -torch.inf)


@implements(ops.topk, when=lambda call: call.x.dtype is dtypes.float32)
def topk(x: Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    # An ascending stable sort puts NaN last, and the lowest index first among equals.
    indices = (-view(x)).argsort(stable=True)[..., :k]
    return view(x).gather(-1, indices), indices


@implements(ops.merge_topk)
def merge_topk(
    a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], k: int, first: int, ids: Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    indices = view(b[1])
    renamed = first + indices if ids is None else view(ids)[indices.clamp(0, len(ids) - 1)]
    values = torch.hstack([view(a[0]), view(b[0])])
    labels = torch.hstack([view(a[1]), renamed.masked_fill(indices < 0, -1)]).clamp(min=-1)
    order = labels.argsort(stable=True)
    for key in ((-values).masked_fill(labels < 0, 0), (labels < 0).byte()):  # the last key counts most
        order = order.gather(1, key.gather(1, order).argsort(stable=True))
    return values.gather(1, order[:, :k]), labels.gather(1, order[:, :k])
