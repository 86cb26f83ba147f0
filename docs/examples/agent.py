"""An agent: a language model that calls your functions until it can answer.

    python agent.py ibm-granite/granite-3.1-1b-a400m-instruct "How many bolts are in stock?"

It needs the `models` extra, and a model whose chat template has tools. The one above is a download of 2.7 GB.
"""

import json
import sys

from gpucore.llm import LLM

STOCK = {"bolts": 412, "nuts": 57, "washers": 0}
MOST_TURNS = 4  # a model can go on calling for ever


def count_stock(item: str) -> dict[str, int]:
    return {"in_stock": STOCK[item]}


FUNCTIONS = {"count_stock": count_stock}
TOOLS = [
    {
        "name": "count_stock",
        "description": "How many of an item the warehouse has",
        "parameters": {"type": "object", "properties": {"item": {"enum": list(STOCK)}}, "required": ["item"]},
    }
]


def answer(llm: LLM, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    for turn in range(MOST_TURNS):
        # The model must look something up before it answers.
        choice = "auto" if turn else "required"
        reply = llm.chat(messages, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=100).wait()
        if not reply.tool_calls:
            return reply.text
        messages.append(reply.message)
        for call in reply.tool_calls:
            # A grammar holds each call to TOOLS, so the function exists and its arguments fit.
            result = json.dumps(FUNCTIONS[call.name](**call.arguments))
            print(f"{call.name}({call.arguments}) gave {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return f"No answer after {MOST_TURNS} turns."


if __name__ == "__main__":
    model, question = sys.argv[1:]
    with LLM.load(model, context=2048, max_sequences=1) as llm:
        print(answer(llm, question))
