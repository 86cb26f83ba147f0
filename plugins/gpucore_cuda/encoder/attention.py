"""`encoder_attention` on tensor cores."""

from pathlib import Path

from gpucore import Kernel, Tensor, dtypes, ops
from gpucore_cuda.llm.support import FLOAT16_ARITHMETIC, GATE, ceil_div

_kernel = Kernel.from_file(Path(__file__).with_name("attention.cu"), overlap=True)


def _serves(call: ops.Call) -> bool:
    aligned = all(tensor.aligned for tensor in (call.qkv, call.out) if tensor is not None)
    head = call.qkv.shape[1] // 3 // call.heads
    return call.qkv.dtype is dtypes.float16 and head in (32, 64, 96, 128) and aligned and not call.spans.address % 8


@ops.encoder_attention.implement(**GATE, when=_serves, tolerance=FLOAT16_ARITHMETIC)
def by_warps(qkv: Tensor, spans: Tensor, heads: int, bias: Tensor | None, out: Tensor) -> None:
    tokens, width = out.shape
    kernel = _kernel.specialize(HEAD=width // heads, BIASED=bias is not None)
    reach = 0 if bias is None else bias.shape[1] // 2
    kernel(qkv, spans, bias, reach, out, tokens, heads, grid=ceil_div(tokens, 64) * heads, block=128)
