"""Feed-forward blocks whose weights lie in the host's memory, while the rest of their layers is on a GPU."""

from gpucore.models.offload.blocks import Bulks, Offloaded, offload, tokens_on_host
from gpucore.models.offload.streaming import MATRICES_HELD

__all__ = ["MATRICES_HELD", "Bulks", "Offloaded", "offload", "tokens_on_host"]
