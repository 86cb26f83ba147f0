"""Model files: safetensors, GGUF and tokenizers."""

from gpucore.formats.weights import Weights, load_weights

__all__ = ["Weights", "load_weights"]
