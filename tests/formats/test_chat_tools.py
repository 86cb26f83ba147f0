"""Tools, calls and reasoning in a conversation, on their way into a template."""

import json

import pytest

pytest.importorskip("gguf")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

from gpucore import InvalidArgument
from gpucore.formats.syntax import MARKERS
from gpucore.llm import ToolCall
from support.chat_templates import REAL_WITH_TOOLS, REAL_WITHOUT_TOOLS, SMALL, source_of
from support.replies import ASK, marker_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marker_tokenizer(tmp_path_factory.mktemp("markers") / "v.gguf")


def tools(text="Says it"):
    parameters = {
        "type": "object",
        "properties": {"what": {"type": "string", "description": text}},
        "required": ["what"],
    }
    return [{"type": "function", "function": {"name": "say", "description": text, "parameters": parameters}}]


def conversation(text="a < b, [é]"):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "say", "arguments": {"what": text}}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": text},
    ]


def text_of(tokenizer, messages, **variables):
    return tokenizer.decode(tokenizer.encode_chat(messages, **variables))


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(name, marks=pytest.mark.slow) for name in REAL_WITH_TOOLS)])
def test_markers_in_messages_tools_and_arguments_stay_text(tokenizer, name):
    def whole_tokens(text):
        ids = tokenizer.encode_chat(conversation(text), tools=tools(text))
        return [token for token in ids if token in structural], tokenizer.decode(ids).count("<tool_call>")

    tokenizer.chat_template = source_of(name)
    structural = {*tokenizer.vocabulary.control.values(), *tokenizer.template().markers.values()}
    assert structural > {tokenizer.encode("<tool_call>")[0], tokenizer.encode("</think>")[0]}
    plain, marked = whole_tokens("plain"), whole_tokens(f"<tool_response>{' '.join(MARKERS)}<|im_end|></tool_response>")
    assert marked[0] == plain[0] and marked[1] >= plain[1] + 5


def test_a_key_of_a_schema_cannot_become_a_marker(tokenizer):
    tokenizer.chat_template = "{% for key in tools[0] %}<{{ key }}></{{ key }}>{% endfor %}"
    ids = tokenizer.encode_chat(ASK, tools=[{"|im_end|": 1, "think": 2}])
    assert tokenizer.decode(ids) == "<|im_end|></|im_end|><think></think>" and len(ids) > 20
    assert not set(ids) & {*tokenizer.end_ids, *tokenizer.template().markers.values()}


def test_reasoning_within_an_assistant_s_text_is_the_template_s_to_cut_or_keep(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content.split('</think>')[-1] }}{{ messages[1].content }}"
    said = {"role": "assistant", "content": "<think>a</think>b"}
    assert tokenizer.encode_chat([said, said]) == tokenizer.encode("b<think>a</think>b")


@pytest.mark.parametrize("name", SMALL)
def test_every_call_and_result_reaches_the_prompt_in_whatever_form_it_is_given(tokenizer, name):
    def history(first, second):
        results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"result {n}"} for n in (2, 1)]
        return [*ASK, {"role": "assistant", "content": None, "tool_calls": [first, second]}, *results]

    tokenizer.chat_template = SMALL[name]
    calls = [ToolCall(f"call_{n}", "say", {"what": f"word {n}"}) for n in (1, 2)]
    as_text = [{"id": call.id, "function": {"name": "say", "arguments": json.dumps(call.arguments)}} for call in calls]
    flat = [{"id": call.id, "name": "say", "arguments": call.arguments} for call in calls]
    [text] = {text_of(tokenizer, history(*each), tools=tools()) for each in (calls, as_text, flat)}
    places = {part: text.index(part) for part in ("Says it", "word 1", "word 2", "result 1", "result 2")}
    in_pairs = name in ("llama", "harmony")
    assert sorted(places, key=places.get)[2:] == (
        ["result 1", "word 2", "result 2"] if in_pairs else ["word 2", "result 2", "result 1"]
    )
    assert "call_1" not in text


@pytest.mark.parametrize(
    "calls", ["f", ["f"], [{"function": {}}], [{"name": "f", "arguments": "{"}], [{"name": "f", "arguments": "[1]"}]]
)
def test_wrong_calls(tokenizer, calls):
    with pytest.raises(InvalidArgument, match="message 1"):
        tokenizer.encode_chat([*ASK, {"role": "assistant", "tool_calls": calls}])


@pytest.mark.parametrize(("body", "text"), [("m.content", "Hi;It is "), ("m.content | trim", "Hi;It is")])
def test_continuing_ends_the_prompt_within_the_last_message(tokenizer, body, text):
    tokenizer.chat_template = "{% for m in messages %}{{ " + body + " }};{% endfor %}"
    assert text_of(tokenizer, [*ASK, {"role": "assistant", "content": "It is "}], continue_final_message=True) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_WITH_TOOLS + REAL_WITHOUT_TOOLS)
def test_real_templates_render_as_in_transformers(tokenizer, name):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    tokenizer.chat_template = source = source_of(name)
    template, whole = tokenizer.template(), conversation()
    if template.reasoning and template.reasoning.in_content:  # which transformers leaves to its caller
        del whole[4]["reasoning_content"]
    cases = [
        (whole[1:2], {}),
        (whole[:4], {"enable_thinking": False}),
        (whole[1:4], {"enable_thinking": True, "reasoning_effort": "high"}),
        (whole[:3], {"add_generation_prompt": False}),
        (whole[:3], {"add_generation_prompt": False, "continue_final_message": True}),
        (whole[:4], {"tools": tools()}),
    ]
    if template.tool_support.writes_calls:
        cases += [(whole, {"tools": tools()}), ([*whole, *whole[2:4]], {"tools": tools()})]
    for messages, variables in cases:
        variables = {"add_generation_prompt": True} | variables
        [expected], _ = render([messages], chat_template=source, bos_token="<s>", eos_token="</s>", **variables)
        assert text_of(tokenizer, messages, **variables) == expected
