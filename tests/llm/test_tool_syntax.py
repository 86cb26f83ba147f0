"""Each family's syntax: what its template writes, the grammar accepts and the parser reads back."""

import itertools
import json
import random
import re

import pytest

pytest.importorskip("llguidance")
pytest.importorskip("jsonschema")

import jsonschema

from gpucore import InvalidArgument
from support.chat_templates import REAL_WITH_TOOLS, REAL_WITHOUT_TOOLS, SMALL, source_of
from support.replies import ASK, Replier, marker_tokenizer
from support.schemas import random_schema

WEATHER = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "minimum": 1},
    "unit": {"type": "string", "enum": ["c", "f"]},
    "on": {"type": "string", "format": "date"},
    "zip": {"type": "string"},
}
WEATHER_MAP = {
    "box": {"type": "object", "properties": {"left": {"type": "number"}, "name": {"type": "string"}}},
    "dark": {"type": "boolean"},
    "layers": {"type": "array", "items": {"type": "string"}},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}


def tool(name, properties, required=(), **fields):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it", "parameters": parameters, **fields},
    }


TOOLS = [tool("weather", WEATHER, ["city"]), tool("weather_map", WEATHER_MAP), tool("now", {})]
CALLS = [
    ("weather", {"city": "São Paulo, {a: [1]} <b>\n😀", "days": 12, "unit": "c", "on": "2024-02-29", "zip": "123"}),
    ("weather_map", {"box": {"left": -1.5, "name": "x"}, "dark": True, "layers": ["a", "b c"], "note": None}),
    ("now", {}),
]
REAL = [pytest.param(name, marks=pytest.mark.slow) for name in REAL_WITH_TOOLS]


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "spelled out"])
def any_replier(request, tmp_path_factory):
    return Replier(marker_tokenizer(tmp_path_factory.mktemp("markers") / "v.gguf", request.param))


@pytest.fixture(scope="module")
def replier(tmp_path_factory):
    return Replier(marker_tokenizer(tmp_path_factory.mktemp("markers") / "v.gguf"))


def calling(calls):
    return [{"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]


def written(replier, message):
    """The text of an assistant's message, as the template puts it after the prompt."""
    tokenizer = replier.tokenizer
    variables = {"tools": TOOLS, "enable_thinking": True}
    prompt = tokenizer.decode(tokenizer.encode_chat(ASK, **variables))
    whole = tokenizer.decode(tokenizer.encode_chat([*ASK, message], add_generation_prompt=False, **variables))
    if not whole.startswith(prompt):  # the prompt opens the reasoning, which the message lacks
        assert prompt.endswith(("<think>\n", "<think>\n</think>"))
        return "</think>" * prompt.endswith("\n") + written_after(replier, whole[prompt.rindex("<think>") :])
    return written_after(replier, whole[len(prompt) :])


def written_after(replier, text):
    ids = itertools.takewhile(lambda token: token not in replier.tokenizer.end_ids, replier.encode(text))
    return replier.tokenizer.decode(list(ids))


def read(parsed):
    return [(name, json.loads(arguments)) for name, arguments in parsed.calls]


@pytest.mark.parametrize("name", [*SMALL, *REAL])
def test_calls_come_back_as_the_template_wrote_them_wherever_they_are_cut(any_replier, name):
    replier = any_replier.ask(source_of(name), tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
    support = replier.tokenizer.template().tool_support
    together = support.writes_several or not support.writes_calls
    for calls in [CALLS, CALLS[2:]] if together else [[call] for call in CALLS]:
        text = written(replier, {"role": "assistant", "reasoning": "Let me see.", "tool_calls": calling(calls)})
        assert replier.accepts(text), text
        whole = replier.parse(replier.encode(text))
        assert (whole.reasoning, whole.text, read(whole)) == ("Let me see." * ("Let me see." in text), "", calls)
        ids = replier.encode(text, bytewise=True)
        assert replier.parse(ids) == whole
        for cut in range(0, len(ids), 1 if name in REAL_WITH_TOOLS else 13):
            part = replier.parse(ids[:cut])
            assert all(
                a[0] == b[0] and b[1].startswith(a[1].rstrip("\ufffd"))
                for a, b in zip(part.calls, whole.calls, strict=False)
            )
            assert "weather" not in part.text and "Let" not in part.text


@pytest.mark.parametrize("name", [*SMALL, *REAL])
def test_an_answer_comes_back_apart_from_its_reasoning(any_replier, name):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    for answer, keywords in [("It is <warm>.", {}), ('{"a": 1}', {"json_schema": {}}), ("12", {"regex": r"\d+"})]:
        replier = any_replier.ask(source_of(name), tools=TOOLS, **thinking, **keywords)
        text = written(replier, {"role": "assistant", "reasoning": "Let me see.", "content": answer})
        if replier.form.reasoning or "Let me see." not in text:
            assert replier.accepts(text), text
            parsed = replier.parse(replier.encode(text, bytewise=True))
            assert parsed == ("Let me see." * ("Let me see." in text), answer, [])


@pytest.mark.parametrize("name", SMALL)
def test_the_grammar_holds_the_model_to_the_choice(any_replier, name):
    def accepted(**keywords):
        replier = any_replier.ask(SMALL[name], tools=TOOLS, **keywords)
        return {case for case, text in texts.items() if replier.accepts(text)}

    def text_of(*calls, content=None):
        return written(any_replier, {"role": "assistant", "content": content, "tool_calls": calling(calls)})

    any_replier.ask(SMALL[name], tools=TOOLS)
    texts = {
        "text": text_of(content="Hello"),
        "weather": text_of(("weather", {"city": "Oslo"})),
        "now": text_of(CALLS[2]),
        "unknown tool": text_of(("later", {})),
        "missing argument": text_of(("weather", {"days": 2})),
        "unknown argument": text_of(("now", {"days": 2})),
        "out of range": text_of(("weather", {"city": "Oslo", "days": 0})),
        "not in the enum": text_of(("weather", {"city": "Oslo", "unit": "k"})),
    }
    if name not in ("llama", "harmony"):
        texts["two"] = text_of(CALLS[2], CALLS[2])
    assert accepted() == {"text", "weather", "now", "two"} & texts.keys()
    assert accepted(tool_choice="none") == {"text"}
    assert accepted(tool_choice="required") == {"weather", "now", "two"} & texts.keys()
    assert accepted(tool_choice="required", parallel_tool_calls=False) == {"weather", "now"}
    assert accepted(tool_choice={"type": "function", "function": {"name": "now"}}) == {"now"}


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "answer", "count"),
    [
        ("hermes", 'On it.\n\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "", "On it.", 1),
        ("hermes", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' * 2 + "\n", "", "", 2),
        ("hermes", "<think>\na\n\nb\n</think>\n\n <tool_cal \n", "a\n\nb", "<tool_cal \n", 0),
        ("llama", '<|python_tag|>{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}', "", "", 2),
        ("llama", '{"age": 3, "pet": {"name": "now"}}', "", '{"age": 3, "pet": {"name": "now"}}', 0),
        ("python", "Sure.<|tool_call_start|>[now(),now()]<|tool_call_end|>".replace(",", ", "), "", "Sure.", 2),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            "Hm",
            "On it.",
            1,
        ),
    ],
)
def test_what_models_write_but_templates_do_not(any_replier, name, text, reasoning, answer, count):
    replier = any_replier.ask(SMALL[name], [{"role": "user", "content": "Use <think>"}], tools=TOOLS)
    assert replier.accepts(text)
    assert replier.parse(replier.encode(text, bytewise=True)) == (reasoning, answer, [("now", "{}")] * count)


def test_python_strings_have_python_s_escapes(replier):
    text = r"""<|tool_call_start|>[weather(city='it\'s \x41\u00e9\n\\ C:\dir "q" \x')]<|tool_call_end|>"""
    assert replier.ask(SMALL["python"], tools=TOOLS).accepts(text)
    assert read(replier.parse(replier.encode(text))) == [("weather", {"city": 'it\'s Aé\n\\ C:\\dir "q" \\x'})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  two\n\nlines \n", "  two\n\nlines \n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "[1", "[1"),
    ],
)
def test_an_unquoted_argument_gets_its_type_from_the_schema(replier, schema, text, value):
    text = f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert replier.ask(SMALL["xml"], tools=[tool("f", {"x": schema})]).accepts(text)
    assert read(replier.parse(replier.encode(text))) == [("f", {"x": value})]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "python"])
def test_whatever_the_grammar_allows_is_a_valid_call(replier, name, seeds):
    generator, finished = random.Random(0), 0
    for seed in seeds:
        schema = random_schema(seed, "object")
        replier.ask(SMALL[name], tools=[{"name": "f", "parameters": schema}], tool_choice="f")
        for ids in filter(None, (replier.wander(generator) for _ in range(3))):
            [(called, arguments)] = read(replier.parse(ids))
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
            finished += called == "f"
    assert finished > 2 * len(seeds)


_NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "n": {"type": "null"}}, "required": ["n"]}


@pytest.mark.parametrize("name", ["xml", "gemma", "python"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"type": "object"}, {"a": [1, {"b": "c"}], "d": "e"}),
        ({"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "boolean"}}, {"a": 1, "b": True}),
        ({"properties": {"b": {"type": "null"}, "a": {"type": "null"}}, "required": ["c"]}, {"a": None, "c": 1}),
        ({"$ref": "#/$defs/Node", "$defs": {"Node": _NODE}}, {"next": {"n": None}, "n": None}),
        ({"properties": {f"p{n}": {"type": "boolean"} for n in range(64)}}, {"p63": True, "p0": False}),
    ],
)
def test_open_recursive_and_wide_parameters(replier, name, schema, arguments):
    replier.ask(SMALL[name], tools=[{"name": "f", "parameters": schema}], tool_choice="f")
    text = written(replier, {"role": "assistant", "tool_calls": calling([("f", arguments)])})
    assert replier.accepts(text) and read(replier.parse(replier.encode(text))) == [("f", arguments)]
    for ids in filter(None, [replier.wander(random.Random(seed), 200) for seed in range(3)]):
        jsonschema.validate(read(replier.parse(ids))[0][1], schema)


@pytest.mark.parametrize("name", SMALL)
def test_whatever_the_grammar_allows_is_read_alike_in_any_tokens(any_replier, name):
    generator = random.Random(1)
    tools = [tool("a", {"x": {"type": "string", "maxLength": 3}, "y": {"type": "array"}}, ["x"]), tool("ab", {})]
    for keywords in {}, {"tool_choice": "required"}, {"regex": "[ \n<{]{0,2}[ab]"}, {"json_schema": {"enum": [{}, 1]}}:
        replier = any_replier.ask(SMALL[name], tools=tools, **keywords)
        for ids in filter(None, (replier.wander(generator, 150) for _ in range(3))):
            parsed = replier.parse(ids)
            assert replier.parse(replier.bytewise(ids)) == parsed
            assert all(("x" in arguments) == (called == "a") for called, arguments in read(parsed))
            if keywords and not parsed.calls:
                assert "tool_choice" not in keywords
                assert re.fullmatch(keywords.get("regex", r"\{\s*\}|1"), parsed.text)


def test_stop_strings_cut_only_free_text(replier):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "X"}}\n</tool_call>'
    replier.ask(SMALL["hermes"], tools=TOOLS)
    assert replier.parse(replier.encode(f"<think>X</think>a{call}"), ["X"]) == (
        "X",
        "a",
        [("weather", '{"city": "X"}')],
    )
    assert replier.parse(replier.encode(f"aXb{call}"), ["X"]) == ("", "a", [])


@pytest.mark.parametrize("name", REAL_WITHOUT_TOOLS)
def test_a_real_template_without_tools_refuses_them(replier, name):
    with pytest.raises(InvalidArgument, match="has no place for tools"):
        replier.ask(source_of(name), tools=TOOLS)


def test_an_unknown_syntax_is_refused(replier):
    with pytest.raises(InvalidArgument, match="syntax that gpucore does not know"):
        replier.ask(SMALL["hermes"].replace("{{ c | tojson }}", "{{ c.name }}<arg_key>"), tools=TOOLS)


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "python"])
def test_an_unsupported_keyword_is_refused_unless_the_tool_is_not_strict(replier, name):
    properties = {"x": {"type": "array", "uniqueItems": True}, "y": {"type": "string", "format": "colour"}}
    with pytest.raises(InvalidArgument, match=r"the tool f .*uniqueItems.*strict"):
        replier.ask(SMALL[name], tools=[tool("f", properties)])
    replier.ask(SMALL[name], tools=[tool("f", properties, strict=False)])
    assert replier.accepts(written(replier, {"role": "assistant", "tool_calls": calling([("f", {"x": [1, 1]})])}))
