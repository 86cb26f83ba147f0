"""Model files: safetensors, GGUF and tokenizers."""
