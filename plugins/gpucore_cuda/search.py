"""The scan of a search for several queries, on tensor cores."""

from pathlib import Path
from typing import Any

from gpucore import Device, Feature, Kernel, Tensor, dtypes, ops

_kernel = Kernel.from_file(Path(__file__).with_name("search_scan.cu"))


def _shared_bytes(tiles: int, width: int) -> int:
    return 16 * tiles * -(-width // 64) * 64


def _resident(device: Any, tiles: int, width: int) -> int:
    """How many blocks have room on a multiprocessor."""
    return int(device.max_shared // (_shared_bytes(tiles, width) + 1024))


def _tiles(device: Device, count: int, width: int) -> int:
    """How many sixteens of queries a block takes, or 0 if not even one fits."""
    fitting = [tiles for tiles in (1, 2, 4) if _resident(device, tiles, width)]
    return next((tiles for tiles in fitting if 16 * tiles >= count), max(fitting, default=0))


@ops.scan_sketch.implement(
    backend="cuda",
    features=[Feature.TENSOR_CORES],
    min_level=(7, 5),
    when=lambda call: (
        call.sketch.layout == "int8" and len(call.queries) > 1 and _tiles(call.device, *call.queries.shape)
    ),
)
def on_tensor_cores(
    queries: Tensor, sketch: ops.Sketch, buckets: int, allowed: Tensor | None, out: tuple[Tensor, ...]
) -> None:
    centre, codes, terms = sketch.parts
    query_codes, query_terms = ops.encode_queries(queries, centre, sketch.metric)
    (count, width), (rows, stride) = queries.shape, codes.shape
    tiles = _tiles(queries.device, count, width)
    block = 256 if _resident(queries.device, tiles, width) == 1 else 128  # eight warps keep a multiprocessor busy
    _kernel.specialize(TILES=tiles, PAIRS=8 if rows > 8 * buckets else 4)(
        *(codes.reinterpret(dtypes.int32), terms, allowed, rows, stride // 16),
        *(query_codes.reinterpret(dtypes.int32), query_terms, count, buckets, *out),
        grid=-(-8 * buckets // block) * -(-count // (16 * tiles)),
        block=block,
        shared=_shared_bytes(tiles, width),
    )
