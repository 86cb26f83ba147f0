"""Text generation from GGUF files and Hugging Face folders."""

from gpucore.formats.messages import ToolCall
from gpucore.formats.tokenizer import Tokenizer
from gpucore.llm.chat.parser import ToolCallDelta
from gpucore.llm.chat.prompt import ChatOptions, ChatPrompt
from gpucore.llm.engine import Activity
from gpucore.llm.generation import Generation
from gpucore.llm.llm import LLM
from gpucore.llm.options import Options
from gpucore.llm.plan import MemoryPlan, PartPlan
from gpucore.llm.request import ScoredToken, Token

__all__ = [
    "LLM",
    "Activity",
    "ChatOptions",
    "ChatPrompt",
    "Generation",
    "MemoryPlan",
    "Options",
    "PartPlan",
    "ScoredToken",
    "Token",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
]
