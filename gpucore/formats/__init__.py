"""Model files (safetensors, GGUF and tokenizers), and files of texts or vectors."""

from gpucore.formats.weights import Weights, load_weights

__all__ = ["Weights", "load_weights"]
