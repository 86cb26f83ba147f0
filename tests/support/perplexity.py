"""Perplexity over some of Python's documentation, in gpucore and in llama.cpp."""

import functools
import re
from pydoc_data.topics import topics

import numpy as np

from gpucore.llm import LLM
from support.decoders import log_softmax
from support.llama_cpp import llama_cpp

TEXT = "\n".join(topics[name] for name in ("execmodel", "compound", "objects", "types")).strip()
CHUNK = 512


@functools.cache
def their_perplexity(path, chunks):
    text = path.with_suffix(".txt")
    text.write_text(TEXT, "utf-8")
    output = llama_cpp(
        "perplexity", "-m", path, "-f", text, "-c", CHUNK, "-b", CHUNK, "--chunks", chunks, "--no-escape"
    )
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])


def perplexity(path, device, chunks):
    """As llama.cpp measures it: over the second half of each chunk."""
    with LLM.load(path, device, context=CHUNK) as llm:
        ids, start = llm.tokenizer.encode(TEXT, add_special=True), llm.tokenizer.encode("", add_special=True)
        scores = []
        for chunk in np.reshape(ids[: chunks * CHUNK], (chunks, CHUNK)):
            chunk[: len(start)] = start
            rows = log_softmax(llm.logits(chunk)[CHUNK // 2 : -1])
            scores += list(rows[np.arange(len(rows)), chunk[CHUNK // 2 + 1 :]])
    return np.exp(-np.mean(scores))
