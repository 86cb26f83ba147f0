"""`linear` over weights as they are stored, on the portable kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpucore.core.codebooks import codebook_constants
from gpucore.core.device import Device
from gpucore.core.dtypes import DType
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.launching import FORMATS, LEAST_BLOCK, fitted, is_gpu, portable_kernel, ragged
from gpucore.ops.transformer.epilogue import Epilogue
from gpucore.ops.transformer.linear import fusing, linear
from gpucore.ops.transformer.norm import Norm, rms_arguments
from gpucore.ops.transformer.pieces import are_stored, pieces_of
from gpucore.ops.transformer.prepare import Weight

_FEW_TOKENS = 24  # up to which a GPU goes by teams, since tiles would be mostly padding, and too few
_AT_ONCE = 3  # weights in a launch: enough for Q, K and V
_TEAM_TOKENS, _TEAM_ROWS, _MAX_LANES = (1, 2, 4), 4, 16  # as in linear_teams.cu
_TILE_TOKENS, _TILE_THREADS = (32, 128), 128  # as in linear_tiles.cu
_by_rows, _by_teams, _by_tiles = (
    portable_kernel(f"transformer/linear_{name}.cu") for name in ("rows", "teams", "tiles")
)


class Matrices(NamedTuple):
    """The weights of one launch. Its spare places have no tensor and no rows."""

    tensors: list[Tensor | None]
    rows: list[int]  # of each expert, in a stack
    types: list[DType]

    @classmethod
    def of(cls, weights: tuple[Weight, ...], experts: int = 1) -> "Matrices":
        spare = _AT_ONCE - len(weights)
        tensors = [weight.parts[0] for weight in weights] + [None] * spare
        rows = [weight.shape[0] // experts for weight in weights] + [0] * spare
        return cls(tensors, rows, [weight.dtype for weight in weights + weights[:1] * spare])


class Groups(NamedTuple):
    """How a launch divides its tokens."""

    size: int
    table: Tensor | None = None  # for a stack of experts: int32 [groups, 3], as in token_groups.cuh
    up_bias: Tensor | None = None  # with gating; the epilogue has the gate's
    first_expert: int = 0  # of this piece of the stack
    experts: int = 1
    top_k: int = 0  # if not 0, `table` is the ids of `experts`, and so many groups of one token share a row of x


def tokens_at_once(device: Device, tokens: int) -> int:
    """The size of the groups, if so many tokens share a matrix."""
    if not is_gpu(device):
        return 1 if tokens == 1 else 4
    sizes = _TEAM_TOKENS if tokens <= _FEW_TOKENS else _TILE_TOKENS
    return next((size for size in sizes if tokens <= size), max(sizes))


def is_tile(size: int) -> bool:
    """Whether groups of this size go to the kernel for tiles, which fuses no norm."""
    return size in _TILE_TOKENS


@linear.portable(when=lambda call: are_stored(*call.weights))
@fusing(norm=lambda x, norm: norm.is_rms and not is_tile(tokens_at_once(x.device, len(x))))
def as_stored(x: Tensor, weights: tuple[Weight, ...], norm: Norm | None, epilogue: Epilogue, out: Tensor) -> None:
    size = tokens_at_once(x.device, len(x))
    for column, some in pieces_of(*weights) if epilogue.gated else _side_by_side(weights):
        rest = epilogue._replace(bias=_from(column, epilogue.bias), residual=_from(column, epilogue.residual))
        up_bias = _from(out.shape[1] + column, epilogue.bias) if epilogue.gated else None
        multiply(x, Matrices.of(some), norm, rest, _from(column, out), out.shape[1], Groups(size, up_bias=up_bias))


def _side_by_side(weights: tuple[Weight, ...]) -> Iterator[tuple[int, tuple[Weight, ...]]]:
    """The plain weights of each launch, after the column at which their products start."""
    plain = tuple(piece for weight in weights for _, (piece,) in pieces_of(weight))
    for first in range(0, len(plain), _AT_ONCE):
        yield sum(weight.shape[0] for weight in plain[:first]), plain[first : first + _AT_ONCE]


def _from(element: int, tensor: Any) -> Any:
    return tensor.reshape(-1)[element:] if element and tensor is not None else tensor


def multiply(
    x: Tensor,
    matrices: Matrices,
    norm: Norm | None,
    epilogue: Epilogue,
    out: Tensor,
    columns: int,
    groups: Groups,
) -> None:
    (tokens, width), gated, on_gpu = x.shape, epilogue.gated, is_gpu(x.device)
    tokens_each = groups.size
    if groups.table is not None:  # the kernels count groups by this
        tokens = groups.table.size if groups.top_k else len(groups.table) * tokens_each
    norm_weight, epsilon = rms_arguments(norm)
    constants: dict[str, Any] = {
        "T": x.dtype,
        "TOKENS": tokens_each,
        "RAGGED": ragged(width, x, norm_weight, *matrices.tensors),
        **codebook_constants(*matrices.types),
    }
    formats = [FORMATS[dtype] for dtype in matrices.types]
    arguments = x, tokens, width, *matrices.tensors, *matrices.rows, *epilogue.elementwise, out, columns, *groups[1:]

    def jobs(rows_each: int) -> int:
        """With gating, half of a job's rows are the gate's."""
        row_jobs = sum(-(-count // (rows_each >> gated)) for count in matrices.rows[gated:])
        return -(-tokens // tokens_each) * row_jobs

    if not on_gpu:
        packed = int.from_bytes(formats, "little")  # a byte for each
        kernel = _by_rows.specialize(**constants)
        kernel(*arguments, norm_weight, epsilon, packed, threads=jobs(2), block=32)
        return
    constants |= {f"FORMAT{index}": number for index, number in enumerate(formats)}
    if is_tile(tokens_each):
        (kernel,), threads = fitted(x.device, _by_tiles.specialize(**constants), most=_TILE_THREADS)
        kernel(*arguments, grid=jobs(threads // 2), block=threads)
        return
    # The fastest for Llama 8B's matrices on an H100: blocks are large only where there are too few to fill it.
    lanes = 2 if tokens_each == 1 else 4
    too_few = tokens_each > 1 and jobs(lanes * _TEAM_ROWS) < 2 * x.device.info.units
    most = 256 if too_few else 128
    while True:
        team_lanes, threads = _fit_team(lanes, most, tokens_each, width)
        kernel = _by_teams.specialize(**constants, LANES=team_lanes, NORM=norm is not None)
        if most == LEAST_BLOCK or threads <= kernel.max_threads(x.device):
            break
        most //= 2
    kernel(*arguments, norm_weight, epsilon, grid=jobs(team_lanes * _TEAM_ROWS), block=threads)


def _fit_team(lanes: int, threads: int, tokens: int, width: int) -> tuple[int, int]:
    """Lanes and threads of which few idle: narrow rows get more lanes, and wide ones rounds of equal length."""
    slices = max(-(-width // (32 if tokens == 1 else 16)), 1)
    while lanes < _MAX_LANES and 2 * lanes * max(slices, _TEAM_ROWS * tokens // 2) <= threads:
        lanes *= 2
    rounds = -(-lanes * slices // threads)
    multiplying, storing = -(-lanes * slices // rounds), lanes * _TEAM_ROWS * tokens // 2
    return lanes, 32 * -(-max(multiplying, storing) // 32)
