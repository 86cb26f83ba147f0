"""`prepare` and `lookup`: weights in the tiles that tiles.cuh describes."""

from typing import NamedTuple

from gpucore import DType, Tensor, dtypes, ops
from gpucore_cuda.llm.support import GATE, ceil_div, kernel, variant

LAYOUT = "cuda.tiles"
STRIP, SLAB = 16, 128  # the rows and inputs of a tile, as in tiles.cuh

_repack = kernel("repack.cu", overlap=False)
_lookup = kernel("lookup.cu")


class Tiling(NamedTuple):
    """The tiles of one element type."""

    dtype: DType

    @property
    def format(self) -> str:
        return "FLOAT16" if self.dtype is dtypes.bfloat16 else self.dtype.name.upper()

    @property
    def slabs(self) -> int:
        return max(1, self.dtype.block // SLAB)

    @property
    def nbytes(self) -> int:
        """As in the file, but that the factors of IQ4_XS are rounded up to a word a lane."""
        return self.dtype.nbytes((STRIP, self.slabs * SLAB)) + 32 * (self.dtype is dtypes.iq4_xs)


@ops.prepare.implement(**GATE, when=lambda call: call.activations == dtypes.float32 and call.weight.size)
def into_tiles(weight: Tensor, activations: DType) -> ops.Weight:
    device, dtype, (rows, inputs) = weight.device, weight.dtype, weight.shape
    tiling, strips = Tiling(dtype), ceil_div(rows, STRIP)
    strip_bytes = ceil_div(inputs, tiling.slabs * SLAB) * tiling.nbytes + STRIP * 4
    tiles = device.empty(strips * strip_bytes, dtypes.uint8, weight.buffer.name)
    repack = _repack.specialize(
        FORMAT=tiling.format, TILE_BYTES=tiling.nbytes, BLOCK_BYTES=dtype.itemsize, BFLOAT=dtype is dtypes.bfloat16
    )
    repack(weight.reinterpret(dtypes.uint8), rows, inputs, tiles, grid=strips, block=STRIP * 32)
    device.event().synchronize()  # kernels read tiles without waiting for the one ahead, which must not be this one
    return ops.Weight(LAYOUT, dtype, weight.shape, (tiles,))


@ops.lookup.implement(**GATE, when=lambda call: call.weight.layout == LAYOUT)
def from_tiles(ids: Tensor, weight: ops.Weight, scale: float, out: Tensor) -> None:
    rows, inputs = weight.shape
    lookup = variant(_lookup, out.device, FORMAT=Tiling(weight.dtype).format)
    lookup(ids, weight.parts[0], rows, inputs, scale, out, grid=(len(ids), ceil_div(inputs, 1024)), block=32)
