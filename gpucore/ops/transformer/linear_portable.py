"""`linear` over weights as they are stored, on the portable kernels."""

from typing import Any, NamedTuple

from gpucore.core.device import Device
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import FORMATS, is_gpu, portable_kernel, ragged
from gpucore.ops.transformer.epilogue import Epilogue
from gpucore.ops.transformer.linear import fusing, linear
from gpucore.ops.transformer.norm import Norm, rms_arguments
from gpucore.ops.transformer.prepare import PLAIN, Weight

_FEW_TOKENS = 24  # up to which a GPU goes by rows, since a tile would be mostly padding
_AT_ONCE = 3  # weights in a launch: enough for Q, K and V
_MAX_TEAM = 128  # as in linear_rows.cu
TILE = 128  # as in linear_tiles.cu
_by_rows, _by_tiles = portable_kernel("transformer/linear_rows.cu"), portable_kernel("transformer/linear_tiles.cu")


class Matrices(NamedTuple):
    """The weights of one launch. Its spare places have no tensor and no rows."""

    tensors: list[Tensor | None]
    rows: list[int]  # of each expert, in a stack
    formats: list[int]

    @classmethod
    def of(cls, weights: tuple[Weight, ...], experts: int = 1) -> "Matrices":
        spare = _AT_ONCE - len(weights)
        tensors = [weight.parts[0] for weight in weights] + [None] * spare
        rows = [weight.shape[0] // experts for weight in weights] + [0] * spare
        formats = [FORMATS[weight.dtype] for weight in weights + weights[:1] * spare]
        return cls(tensors, rows, formats)

    @property
    def arguments(self) -> list[Any]:
        return [*self.tensors, *self.rows, int.from_bytes(self.formats, "little")]  # a byte for each format


class Groups(NamedTuple):
    """How a launch divides its tokens."""

    size: int
    table: Tensor | None = None  # for a stack of experts: int32 [groups, 3], as in token_groups.cuh
    up_bias: Tensor | None = None  # a stack has it apart from the gate's


def tokens_at_once(device: Device, tokens: int) -> int:
    """The size of the groups, if so many tokens share a matrix."""
    return TILE if is_gpu(device) and tokens > _FEW_TOKENS else 1 if tokens == 1 else 4


@linear.portable(when=lambda call: all(weight.layout == PLAIN for weight in call.weights))
@fusing(norm=lambda x, norm: norm.is_rms and tokens_at_once(x.device, len(x)) < TILE)
def as_stored(x: Tensor, weights: tuple[Weight, ...], norm: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    multiply(x, Matrices.of(weights[:_AT_ONCE]), norm, epilogue, out, out.shape[1])
    for first in range(_AT_ONCE, len(weights), _AT_ONCE):
        column = sum(weight.shape[0] for weight in weights[:first])
        bias, residual = (None if part is None else _from(column, part) for part in (epilogue.bias, epilogue.residual))
        rest = epilogue._replace(bias=bias, residual=residual)
        multiply(x, Matrices.of(weights[first : first + _AT_ONCE]), norm, rest, _from(column, out), out.shape[1])


def _from(element: int, tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[element:]


def multiply(
    x: Tensor,
    matrices: Matrices,
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    columns: int,
    groups: Groups | None = None,
) -> None:
    (tokens, width), gated, on_gpu = x.shape, epilogue.gated, is_gpu(x.device)
    tokens_each, table, up_bias = groups or Groups(tokens_at_once(x.device, tokens))
    if table is not None:
        tokens = len(table) * tokens_each  # the kernels count groups by this
    norm_weight, epsilon = rms_arguments(norm)
    constants = {"T": x.dtype, "RAGGED": ragged(width, x, norm_weight, *matrices.tensors)}
    arguments = *matrices.arguments, *epilogue.elementwise, out, columns, table, up_bias

    def jobs(rows_each: int) -> int:
        """With gating, half of a job's rows are the gate's."""
        row_jobs = sum(-(-count // (rows_each >> gated)) for count in matrices.rows[gated:])
        return -(-tokens // tokens_each) * row_jobs

    if tokens_each == TILE:
        _by_tiles.specialize(**constants)(x, tokens, width, *arguments, grid=jobs(TILE), block=256)
        return
    geometry: dict[str, Any]
    if on_gpu:
        # More rows to a block spare it reading x, as long as there are blocks enough to fill the device.
        units, most = x.device.info.units, 8 if tokens_each == 1 else 4
        half_rows = 4 if jobs(8) >= 3 * units else 2
        if jobs(2 * most) >= 12 * units:
            half_rows = most
        shares = max(-(-width // (32 if tokens_each == 1 else 16)), 1)  # of the inputs, each for one thread at a time
        rounds = -(-shares // _MAX_TEAM)
        constants |= {f"FORMAT{index}": number for index, number in enumerate(matrices.formats)}
        geometry = {"grid": jobs(2 * half_rows), "block": 32 * -(-shares // (32 * rounds))}
    else:
        half_rows, geometry = 1, {"threads": jobs(2), "block": 32}
    kernel = _by_rows.specialize(**constants, TOKENS=tokens_each, TEAM=on_gpu)
    kernel(x, tokens, width, half_rows, norm_weight, epsilon, *arguments, **geometry)
