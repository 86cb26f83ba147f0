"""The parts that families build their models from. Each declares its tensors, state and scratch, and runs itself."""

from gpucore.models.blocks.attention import Attention
from gpucore.models.blocks.block import NO_SCRATCH, Block, Scratch
from gpucore.models.blocks.embeddings import SummedEmbedding, TokenEmbedding
from gpucore.models.blocks.feed_forward import FeedForward
from gpucore.models.blocks.heads import LMHead, Pooler
from gpucore.models.blocks.scope import Scope

__all__ = [
    "NO_SCRATCH",
    "Attention",
    "Block",
    "FeedForward",
    "LMHead",
    "Pooler",
    "Scope",
    "Scratch",
    "SummedEmbedding",
    "TokenEmbedding",
]
