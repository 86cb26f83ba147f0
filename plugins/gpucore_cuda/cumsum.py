"""`cumsum` of long rows in one pass, where the portable kernels read them twice."""

from collections.abc import Callable
from pathlib import Path

from gpucore import DType, Kernel, Tensor, dtypes, ops

_kernel = Kernel.from_file(Path(__file__).with_name("cumsum.cu"))
_TILE_BYTES, _GROUP = 16384, 128  # as in the kernel
_MOST_TILES = 512 * _GROUP  # each reads the totals of all earlier groups


def _types(call: ops.Call) -> tuple[DType, DType]:
    """That of the result, and that of the sums."""
    target = ops.cumsum.bind((call.x, call.axis), {})[2].dtype
    return target, dtypes.float32 if target.itemsize < 4 else target


def _tiles(call: ops.Call) -> int:
    return int(-(-ops.Axis.of(call.x, call.axis).length * _types(call)[1].itemsize // _TILE_BYTES))


def _serves(call: ops.Call) -> bool:
    return bool(call.x.size and ops.Axis.of(call.x, call.axis).inner == 1 and 1 < _tiles(call) <= _MOST_TILES)


@ops.cumsum.implement(backend="cuda", when=_serves, planned=True)
def looking_back(call: ops.Call) -> Callable[..., None]:
    device, tiles = call.device, _tiles(call)
    rows, length, _ = ops.Axis.of(call.x, call.axis)
    target, wide = _types(call)
    kernel = _kernel.specialize(FROM=call.x.dtype, TO=target, WIDE=wide)
    launch = kernel.planned(device, length, tiles, grid=rows * tiles, block=256)
    posts = ops.Spec(rows * (tiles + tiles // _GROUP) * wide.itemsize // 4, dtypes.uint64)

    def run(x: Tensor, axis: int | None, out: Tensor) -> None:
        launch(x, ops.cumsum.allocate(device, posts).fill_bytes(0), out)

    return run
