"""`prepare` and `lookup`: weights in the tiles that tiles.cuh describes."""

from typing import NamedTuple

from gpucore import DType, Tensor, dtypes, ops
from gpucore.plugin import quants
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
        """As in the file, but that the factors of two types are rounded up to whole words a lane."""
        return self.dtype.nbytes((STRIP, self.slabs * SLAB)) + 32 * (self.dtype in (dtypes.iq1_m, dtypes.iq4_xs))


def format_constants(**types: DType) -> dict[str, str]:
    """The constants that tell a kernel the types of its tiles."""
    return {name: Tiling(dtype).format for name, dtype in types.items()} | quants.codebook_constants(*types.values())


def codebook_bytes(*tilings: Tiling) -> int:
    """The shared memory that a kernel for these types sets aside, beside what its launch asks for."""
    books = {quants.CODEBOOKS.get(tiling.dtype) for tiling in tilings}
    return sum(4 << book.index_bits for book in books if book)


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
    lookup = variant(_lookup, out.device, **format_constants(FORMAT=weight.dtype))
    lookup(ids, weight.parts[0], rows, inputs, scale, out, grid=(len(ids), ceil_div(inputs, 1024)), block=32)
