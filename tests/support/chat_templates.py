"""Chat templates for tests: a small one in the syntax of each family, and the real ones where they are at hand."""

from pathlib import Path

import pytest

REAL_FOLDER = Path(__file__).parents[2].parent / "shared" / "templates"
REAL_WITH_TOOLS = [
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen-QwQ-32B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "LFM2-8B-A1B",
    "LFM2.5-8B-A1B",
    "LFM2.5-Instruct",
    "LFM2.5-VL",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "unsloth-mistral-Devstral-Small-2507",
]
REAL_WITHOUT_TOOLS = ["HuggingFaceTB-SmolLM3-3B", "microsoft-Phi-3.5-mini-instruct"]


def _chatml(calls="", reasoning="", tools="{{ tools | tojson if tools }}", prompt=""):
    """`calls` has `c`, each call's function, in a loop."""
    calls = "{% for call in m.tool_calls %}{% set c = call.function %}" + calls + "{% endfor %}" if calls else ""
    reasoning = "{% if m.reasoning_content %}" + reasoning + "{% endif %}"
    return (
        f"{tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:{reasoning}{{{{ m.content }}}}{calls}<|im_end|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant:{prompt}{{% endif %}}"
    )


def _listed(start, call, separator, end):
    return f"{{{{ '{start}' if loop.first else '{separator}' }}}}{call}{{{{ '{end}' if loop.last }}}}"


_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_UNLESS_OFF = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_OBJECT = "{{ c | tojson }}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
SMALL = {
    "hermes": _chatml(
        "{{ '\n' if not loop.first }}<tool_call>\n" + _OBJECT + "\n</tool_call>", _THINK, prompt=_UNLESS_OFF
    ),
    "xml": _chatml(
        "{{ '\n' if not loop.first }}<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        _THINK,
        prompt="<think>\n",
    ),
    "llama": _chatml(
        "{{ raise_exception('one call only') if not loop.first }}"
        "{{ {'name': c.name, 'parameters': c.arguments} | tojson }}"
    ),
    "gemma": _GEMMA_VALUE
    + _chatml(
        "<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>",
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "harmony": (
        "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ c.name }}"
        "<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "python": _chatml(
        _listed(
            "<|tool_call_start|>[",
            "{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}"
            "{{ ', ' if not loop.last }}{% endfor %})",
            ", ",
            "]<|tool_call_end|>",
        )
    ),
    "granite": _chatml(tools="{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}{% endif %}"),
    "phi": _chatml(tools="{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"),
    "smollm": _chatml(
        reasoning=_THINK, tools='{% if xml_tools %}{{ xml_tools }} Write <tool_call>\n{"name": ...}{% endif %}'
    ),
    "ministral": "{# [THINK] #}" + _chatml("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
    "mistral-small": _chatml("[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]{{ c.arguments | tojson }}"),
    "nemo": _chatml(_listed("[TOOL_CALLS][", "{{ dict(c, id=call.id) | tojson }}", ", ", "]")),
}


def source_of(name):
    if name in SMALL:
        return SMALL[name]
    if not REAL_FOLDER.is_dir():
        pytest.skip("needs the real templates")
    return (REAL_FOLDER / f"{name}.jinja").read_text()
