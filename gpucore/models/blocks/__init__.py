"""The parts that families build their models from. Each declares its tensors, state and scratch, and runs itself."""

from gpucore.models.blocks.attention import Attention
from gpucore.models.blocks.delta_net import GatedDeltaNet
from gpucore.models.blocks.embeddings import SummedEmbedding, TokenEmbedding
from gpucore.models.blocks.experts import EXPERT_TENSORS, ExpertSizes, MixtureOfExperts
from gpucore.models.blocks.feed_forward import FeedForward
from gpucore.models.blocks.heads import LMHead
from gpucore.models.blocks.layer_inputs import LayerEnd, LayerInputs
from gpucore.models.blocks.scope import Scope
from gpucore.models.blocks.short_conv import ShortConvolution

__all__ = [
    "EXPERT_TENSORS",
    "Attention",
    "ExpertSizes",
    "FeedForward",
    "GatedDeltaNet",
    "LMHead",
    "LayerEnd",
    "LayerInputs",
    "MixtureOfExperts",
    "Scope",
    "ShortConvolution",
    "SummedEmbedding",
    "TokenEmbedding",
]
