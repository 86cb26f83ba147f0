"""Text generation from GGUF files and Hugging Face folders."""

from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm.engine import Activity
from gpucore.llm.generation import Generation
from gpucore.llm.llm import LLM
from gpucore.llm.options import Options
from gpucore.llm.plan import MemoryPlan
from gpucore.llm.request import Token

__all__ = ["LLM", "Activity", "Generation", "MemoryPlan", "Options", "Token", "Tokenizer"]
