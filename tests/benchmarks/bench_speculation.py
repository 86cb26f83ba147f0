"""Speculation with real weights, against plain decoding of the same prompts.

BENCH_MODEL and BENCH_DRAFT name the models. The default is SmolLM2-360M, with 135M to draft for it.
"""

import inspect
import os
import statistics
import textwrap
import time

from harness import Row

from gpucore.llm import LLM

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
DRAFT = os.environ.get("BENCH_DRAFT", "HuggingFaceTB/SmolLM2-135M-Instruct")

LETTER = (
    "Thank you for your order of 3 March. We are sorry that the parcel has not arived yet. It left our warehouse on "
    "Monday, and the carrier tells us that it is now at the depot nearest to you. If it has not reached you by Friday, "
    "please write to us again, and we will send another at no charge or refund you in full, whichever you prefer."
)
ROWS = "\n".join(
    f'{{"id": {n}, "city": "{city}", "open": true}}'
    for n, city in enumerate(["Lyon", "Oslo", "Kyoto", "Lima", "Perth"])
)
EDITS = [
    f"Correct the spelling in this letter, and write it out again:\n\n{LETTER}",
    f"Write these lines again, with true changed to false:\n\n{ROWS}",
    f"Rename `text` to `source`, and give the whole code:\n\n```python\n{inspect.getsource(textwrap.indent)}```",
    f"Add type hints, and give the whole code:\n\n```python\n{inspect.getsource(statistics.median_low)}```",
]
OPEN_ENDED = [
    "Write a short story about a lighthouse.",
    "Explain how vaccines work.",
    "What should I cook tonight, and why?",
    "Write a Python function that merges two sorted lists.",
]


def rate(llm, batches, **options):
    """Tokens a second from the first ones on, and the texts."""
    tokens, seconds, texts = 0, 0, []
    for prompts in batches:
        replies = [llm.chat([{"role": "user", "content": prompt}], max_tokens=160, **options) for prompt in prompts]
        for reply in replies:
            next(reply)
        before, start = sum(reply.completion_tokens for reply in replies), time.perf_counter()
        for reply in replies:
            reply.expect("batch")
        texts += [reply.wait().text for reply in replies]
        tokens += sum(reply.completion_tokens for reply in replies) - before
        seconds += time.perf_counter() - start
    return tokens / seconds, texts


def compare(llm, job, batches, target, **options):
    """The first round warms up. Passes of other shapes round differently, so a near tie may part the texts."""
    runs = [[rate(llm, batches, speculate=each, **options) for each in (True, False)] for _ in range(3)]
    (ours, texts), (plain, wanted) = (max(each) for each in zip(*runs[1:], strict=True))
    assert sum(text[:40] == other[:40] for text, other in zip(texts, wanted, strict=True)) >= len(texts) / 2
    return Row(job, "tok/s", ours, None, "plain", plain, target)


def rows(device, peers):
    alone = [[prompt] for prompt in OPEN_ENDED]
    with LLM.load(MODEL, device, context=2048) as llm:
        yield compare(llm, "Edits", [[prompt] for prompt in EDITS], 2)
        yield compare(llm, "Open-ended replies", alone, 0.97)
        yield compare(llm, "The same, sampled", alone, 0.97, temperature=0.8, seed=1)
        yield compare(llm, "A batch of four of those", [OPEN_ENDED], 0.97)
        yield compare(llm, "A batch of eight, half of them edits", [OPEN_ENDED + EDITS], 0.97)
    if DRAFT:
        with LLM.load(MODEL, device, context=2048, draft=DRAFT) as llm:
            yield compare(llm, "Open-ended replies, with a draft model", alone, 0.97)
