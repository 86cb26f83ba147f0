"""Text embeddings and reranking with sentence-transformers models, and checks that a device computes them rightly."""

from gpucore.embedding.either import load_either
from gpucore.embedding.embedder import Embedder, Embeddings
from gpucore.embedding.golden import Golden
from gpucore.embedding.reranker import Ranked, Reranker, Scores
from gpucore.embedding.splitting import Piece
from gpucore.embedding.validation import Validation, validate

__all__ = [
    "Embedder",
    "Embeddings",
    "Golden",
    "Piece",
    "Ranked",
    "Reranker",
    "Scores",
    "Validation",
    "load_either",
    "validate",
]
