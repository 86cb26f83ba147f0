"""Replies under a JSON schema or a regular expression."""

import json
import random
import re
import subprocess
import sys
from typing import Literal

import pytest

pytest.importorskip("llguidance")
pytest.importorskip("jsonschema")

import jsonschema

from gpucore import InferenceFailed, InvalidArgument
from gpucore.llm import LLM
from support.chat_templates import SMALL
from support.decoders import ids_of
from support.replies import ASK, Replier, marker_tokenizer
from support.schemas import random_schema

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
TAGGED = {"type": "object", "properties": {"k": {"const": 1}}}
RANDOM = {"temperature": 1, "seed": 1, "max_tokens": 400}


def check_replies(llm, schemas, ask):
    replies = [ask(schema, seed) for seed, schema in enumerate(schemas)]
    for reply in replies:
        reply.expect(llm)
    finished = [
        (reply, schema) for reply, schema in zip(replies, schemas, strict=True) if reply.wait().finish_reason == "stop"
    ]
    for reply, schema in finished:
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
    return len(finished)


def test_replies_to_varied_schemas_all_validate(host_llm):
    def ask(schema, seed):
        return host_llm.generate("hi", json_schema=schema, temperature=1, seed=seed)

    assert check_replies(host_llm, [random_schema(seed) for seed in range(200)], ask) == 200


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_real_model_s_replies_to_varied_schemas_all_validate(granite):
    def ask(schema, seed):
        question = [{"role": "user", "content": "Make up a short JSON value."}]
        return granite.chat(question, json_schema=schema, temperature=0.8, seed=seed, max_tokens=1000)

    assert check_replies(granite, [random_schema(seed) for seed in range(200)], ask) == 200


def test_constrained_and_free_replies_share_a_batch(llm):
    alone = llm.generate("hi", max_tokens=8, ignore_eos=True).wait()
    free = llm.generate("hi", max_tokens=8, ignore_eos=True)
    person, digits = llm.chat(ASK, json_schema=PERSON, **RANDOM), llm.generate("a", regex=r"\d{3}-\d\d", **RANDOM)
    assert ids_of(free) == ids_of(alone.tokens)
    jsonschema.validate(json.loads(person.wait().text), PERSON)
    assert re.fullmatch(r"[0-9]{3}-[0-9]{2}", digits.wait().text)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "pattern",
    [" [a-z]{3}", "^(yes|no)$", r"\w\W\s\S\d\D", "(?i)a/b\n", "", "é😀[一-十]", r"[\w-]{2}\.[^\s\d]", r"\<s\>"],
)
def test_a_reply_matches_its_regular_expression(tiny, family, pattern):
    with LLM.load(tiny(family), "cpu") as llm:
        replies = llm.generate_batch(["a", "b", llm.chat_prompt(ASK)], regex=pattern, **RANDOM)
    assert all(reply.finish_reason == "stop" and re.fullmatch(pattern, reply.text) for reply in replies)


def test_a_schema_may_be_text_or_a_pydantic_model(host_llm):
    pydantic = pytest.importorskip("pydantic")

    class Switch(pydantic.BaseModel, extra="forbid"):
        on: bool

    for schema in Switch, json.dumps(Switch.model_json_schema()):
        Switch.model_validate_json(host_llm.generate("hi", json_schema=schema, **RANDOM).text)


def test_no_field_of_a_pydantic_model_can_be_skipped_or_made_up(tmp_path):
    class Link(pytest.importorskip("pydantic").BaseModel):
        age: int | None = None
        name: str = ""
        next: "Link" = None

    replier = Replier(marker_tokenizer(tmp_path / "v.gguf")).ask(SMALL["llama"], json_schema=Link)
    assert replier.accepts('{"age": null, "name": "Ann"}')
    assert not any(map(replier.accepts, ['{"name": "Ann"}', '{"age": 3, "name": "Ann", "job": 1}']))


@pytest.mark.parametrize("template", ["hermes", "gemma"])
def test_a_tagged_union_may_be_recursive_and_its_tags_have_defaults(tmp_path, template):
    pydantic = pytest.importorskip("pydantic")

    class Zero(pydantic.BaseModel):
        op: Literal["zero"] = "zero"

    class Next(pydantic.BaseModel):
        op: Literal["next"] = "next"
        of: "Zero | Next" = pydantic.Field(discriminator="op")

    tools = [{"name": "f", "parameters": Next}]
    replier = Replier(marker_tokenizer(tmp_path / "v.gguf"))
    replier.ask(SMALL[template], tools=tools, tool_choice="f", reasoning_effort="none")
    for seed in range(5):
        [(_, arguments)] = replier.parse(replier.wander(random.Random(seed))).calls
        Next.model_validate_json(arguments)
    replier.ask(SMALL["llama"], json_schema=Next.model_json_schema())
    assert replier.accepts('{"op": "next", "of": {"op": "next", "of": {"op": "zero"}}}')
    assert not replier.accepts('{"op": "next", "of": {}}')


def test_parameters_under_another_api_s_name_are_not_taken_for_none(shared_llm):
    with pytest.raises(InvalidArgument, match='give its input_schema as "parameters"'):
        shared_llm.chat(ASK, tools=[{"name": "f", "input_schema": PERSON}])


def test_white_space_cannot_run_away(host_llm):
    blanks = {token: 100 for text in " \n\t\r" for token in host_llm.tokenizer.encode(text)}
    schema = PERSON | {"x-guidance": {"whitespace_flexible": True}}
    reply = host_llm.generate("hi", json_schema=schema, logit_bias=blanks, **RANDOM).wait()
    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.text), PERSON)


def test_a_number_cannot_run_away_but_other_digits_may_go_on(host_llm):
    def ones(**keywords):
        bias = {host_llm.tokenizer.encode("1")[0]: 100, host_llm.tokenizer.eos_id: 50}
        return host_llm.generate("hi", logit_bias=bias, max_tokens=60, **keywords).text.count("1")

    assert ones(json_schema={"type": "integer"}) == 40
    assert ones(json_schema={"type": "string", "pattern": "^1+$"}) > 50 and ones(regex="1+") == 60


def test_guessed_tokens_are_held_to_the_grammar_too(tiny):
    with LLM.load(tiny(), "cpu", draft=tiny()) as llm:
        guessed, plain = (llm.generate("hi", regex="([a-f]{3} ){20}", speculate=each).wait() for each in (True, False))
    assert guessed.drafted_tokens and not plain.drafted_tokens
    assert re.fullmatch("([a-f]{3} ){20}", guessed.text)


@pytest.mark.parametrize("template", ["hermes", "gemma", "harmony"])
def test_a_draft_that_is_taken_back_leaves_no_trace_even_if_it_ended_the_reply(tmp_path, template):
    replier, generator = Replier(marker_tokenizer(tmp_path / "v.gguf")), random.Random(0)
    replier.ask(SMALL[template], tools=[{"name": "f", "parameters": PERSON}], json_schema={"type": "integer"})
    for _ in range(4):
        assert replier.survives_drafts(replier.wander(generator, 2000), generator)


def test_only_the_limit_of_tokens_can_cut_a_reply(host_llm):
    reply = host_llm.generate("hi", json_schema=PERSON, stop=["age", "}"], **RANDOM)
    jsonschema.validate(json.loads(reply.text), PERSON)
    assert host_llm.generate("hi", json_schema=PERSON, max_tokens=5).wait().finish_reason == "length"


@pytest.mark.parametrize("template", ["hermes", "xml", "harmony", "gemma"])
def test_the_schema_holds_only_after_the_reasoning(tmp_path, template):
    replier = Replier(marker_tokenizer(tmp_path / "v.gguf")).ask(SMALL[template], json_schema={"const": [1]})
    text = {
        "hermes": "<think>\nNo JSON\n</think>\n\n",
        "xml": "No JSON</think>",
        "harmony": "<|channel|>analysis<|message|>No JSON<|end|><|start|>assistant<|channel|>final<|message|>",
        "gemma": "<|channel>thought\nNo JSON<channel|>",
    }[template]
    assert [replier.accepts(text + answer) for answer in ("[1]", "[2]", "")] == [True, False, False]
    assert not replier.accepts(text[: text.index("JSON")])
    assert replier.parse(replier.encode(text + "[1]")) == ("No JSON", "[1]", [])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "exclusiveMaximum": 1}, "0.999", "0." + "9" * 20),
        ({"type": "number", "exclusiveMinimum": 0}, "0.000001", "0." + "0" * 400 + "1"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.15}, "0.1", "0"),
        ({"type": "number", "minimum": -0.95, "multipleOf": 0.25}, "-0.75", "-0.9"),
        ({"type": "string", "maxLength": 2}, json.dumps("é😀"), json.dumps("\ud83d")),
        ({"type": ["integer", "null"], "exclusiveMinimum": 0, "exclusiveMaximum": 2}, "1", "0"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-5", str(2**63)),
        ({"properties": {"a": {"type": "integer"}}, "additionalProperties": True}, '{"b": "\\n"}', '{"\\u0061": "x"}'),
        ({"properties": {"age": {}}}, '{"age": 3}', '{"age_in_years": 3}'),
        ({"properties": {"age": {}}}, "{}", '"Hi"'),
        ({"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', '{"a": 2}'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": ["string", "null"], "format": "time"}, '"09:54:59Z"', '"09:54:60Z"'),
        ({"type": "string", "format": "date-time"}, '"2027-03-03T14:00:00+01:00"', '"0000-03-03T14:00:00Z"'),
        ({"type": "string", "format": "path"}, '"a/b"', "1"),
        ({"type": "array", "uniqueItems": False, "items": {"propertyNames": {"type": "string"}}}, "[{}, {}]", "{}"),
    ],
)
def test_the_edges_of_a_schema_hold_as_a_reader_sees_them(tmp_path, schema, valid, invalid):
    replier = Replier(marker_tokenizer(tmp_path / "v.gguf")).ask(SMALL["llama"], json_schema=schema)
    assert replier.accepts(valid) and not replier.accepts(invalid)


def test_reasoning_that_is_turned_off_cannot_start(tmp_path):
    replier = Replier(marker_tokenizer(tmp_path / "v.gguf")).ask(SMALL["hermes"], regex="a", reasoning_effort="none")
    assert replier.accepts("a") and not replier.accepts("<think>b</think>a")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"properties": {"a": {"not": {"const": 1}}}}}, '"not"'),
        ({"json_schema": {"if": {"const": 1}, "then": False}}, '"if"'),
        ({"json_schema": {"dependentRequired": {"a": ["b"]}}}, "dependentRequired"),
        ({"json_schema": {"dependencies": {"a": ["b"]}}}, "dependencies"),
        ({"json_schema": {"contains": {"const": 1}}}, "contains"),
        ({"json_schema": {"unevaluatedProperties": False}}, "unevaluatedProperties"),
        ({"json_schema": {"propertyNames": {"maxLength": 1}}}, "propertyNames"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"minimum": 1}]}}, "oneOf"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, "look-around"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "requires itself"),
        ({"json_schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "requires itself"),
        ({"json_schema": {"anyOf": [{"type": "array", "minItems": 1, "items": {"$ref": "#"}}]}}, "requires itself"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"enum": [[2**53 + 1]]}}, "9007199254740993"),
        ({"json_schema": {"type": "text"}}, "text"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"name": "person", "schema": PERSON}}, 'only ."name", "schema"'),
        ({"json_schema": {"oneOf": [TAGGED | {"required": [[]]}], "discriminator": {"propertyName": "k"}}}, "string"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": [1]}, "a schema is a mapping"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": "a)(b"}, "regex cannot be enforced"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "[a&&b]"}, "regex cannot be enforced"),
        ({"regex": 5}, "regex"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(shared_llm, keywords, message):
    with pytest.raises(InvalidArgument, match=message) as refusal:
        shared_llm.generate("hi", **keywords)
    assert refusal.value.option in keywords and "%json" not in str(refusal.value)


def test_a_grammar_that_fails_midway_does_not_pass_for_a_finished_reply(host_llm):
    reply = host_llm.generate("hi", regex="a{20}")
    next(reply)
    reply._sequence.guide.constraint.advance(host_llm.tokenizer.encode("b")[0])
    with pytest.raises(InferenceFailed, match="grammar"):
        reply.wait()


def test_llguidance_is_imported_only_when_needed():
    subprocess.run(
        [sys.executable, "-Pc", "import sys, gpucore.llm; assert 'llguidance' not in sys.modules"], check=True
    )
