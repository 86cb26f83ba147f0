"""The parts that families build their models from. Each declares its tensors, state and scratch, and runs itself."""

from gpucore.models.blocks.attention import Attention
from gpucore.models.blocks.embeddings import SummedEmbedding, TokenEmbedding
from gpucore.models.blocks.feed_forward import FeedForward
from gpucore.models.blocks.heads import LMHead
from gpucore.models.blocks.scope import Scope

__all__ = ["Attention", "FeedForward", "LMHead", "Scope", "SummedEmbedding", "TokenEmbedding"]
