"""`route`: the router's logits, as accurate as float32, and then each token's top-k."""

import math
from typing import NamedTuple, get_args

from gpucore import Tensor, ops
from gpucore.ops import Router, Scoring, SharedExpert, rms_arguments
from gpucore_cuda.llm.linear import in_vectors
from gpucore_cuda.llm.support import GATE, ceil_div, kernel, variant

_matvec, _matmul, _choose = kernel("router_matvec.cu"), kernel("router_matmul.cu"), kernel("choose.cu")

_MOST_EXPERTS, _MOST_WIDTH = 512, 8192  # what fits in registers: a warp's logits, and a block's rows
_MOST_TOKENS = 65535  # as a grid's height
_THREADS = 256  # as in router_matvec.cu
_FEW_TOKENS = 8  # beyond these, router_matvec.cu would read the weights too often


class _Tile(NamedTuple):
    """The constants of router_matmul.cu."""

    DOWN: int
    ACROSS: int
    WARPS: int


_TILES = _Tile(2, 4, 8), _Tile(1, 2, 16), _Tile(1, 1, 16)  # the larger read less, but may leave the card part empty


def routes(x: Tensor, router: Router) -> bool:
    """Whether these kernels can."""
    count, width = router.weight.shape
    fits = count <= _MOST_EXPERTS and router.top_k <= 32 and 0 < width <= _MOST_WIDTH and width % 16 == 0
    return fits and 0 < len(x) <= _MOST_TOKENS and in_vectors(x, router.norm) and router.weight.aligned


def per_lane(router: Router) -> int:
    """The constant of top_k.cuh."""
    return ceil_div(len(router.weight), 32)


def scoring_arguments(router: Router) -> tuple[int, Tensor | None]:
    return get_args(Scoring).index(router.scoring), router.scales


def router_logits(x: Tensor, router: Router, shared: SharedExpert | None = None) -> Tensor:
    """[tokens, experts], with one more column if the shared expert has a gate."""
    device, (tokens, width), count = x.device, x.shape, len(router.weight)
    gate, gate_norm = (shared.gate, shared.up.norm) if shared and shared.gate is not None else (None, None)
    rows = count + (gate is not None)
    logits = device.empty((tokens, rows), name="router logits")
    arguments = (
        x,
        width,
        router.weight,
        *rms_arguments(router.norm),
        router.bias,
        count,
        gate,
        *rms_arguments(gate_norm),
    )
    if tokens <= _FEW_TOKENS or not device.supports("async_copy"):  # TF32 came with that
        each = min(ceil_div(rows * tokens, device.info.units), 4 if width <= _MOST_WIDTH // 2 else 2)
        matvec = variant(_matvec, device, ROWS=each, CHUNKS=ceil_div(width, 4 * _THREADS))
        matvec(*arguments, logits, grid=(ceil_div(rows, each), tokens), block=_THREADS)
        return logits

    def grid(tile: _Tile) -> tuple[int, int]:
        return ceil_div(count, 8 * tile.ACROSS) + (gate is not None), ceil_div(tokens, 16 * tile.DOWN)

    tile = next((tile for tile in _TILES if 2 * math.prod(grid(tile)) >= device.info.units), _TILES[-1])
    matmul = variant(_matmul, device, **tile._asdict(), NORMED=router.norm is not None)
    matmul(*arguments, logits, tokens, grid=grid(tile), block=32 * tile.WARPS)
    return logits


def choose(logits: Tensor, router: Router, ids: Tensor, scores: Tensor) -> None:
    arguments = *logits.shape, len(router.weight), router.top_k, *scoring_arguments(router)
    chooser = variant(_choose, logits.device, PER_LANE=per_lane(router))
    chooser(logits, *arguments, ids, scores, grid=ceil_div(len(logits), 4), block=4 * 32)


@ops.route.implement(**GATE, when=lambda call: routes(call.x, call.router))
def in_two_launches(x: Tensor, router: Router, out: tuple[Tensor, Tensor]) -> None:
    choose(router_logits(x, router), router, *out)
