import ctypes
import json
import platform
import tracemalloc

import pytest

pytest.importorskip("gguf")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument, UnsupportedModel
from gpucore.formats.gguf import GGUF
from gpucore.formats.tokenizer import Tokenizer
from support.gguf_models import write_file, write_vocabulary

BOS, IM_START, IM_END = 1, 3, 4
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["llama", "mistral"])
def tokenizer(request, tmp_path):
    return Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", request.param))


@pytest.fixture(scope="module")
def small_tokenizer(tmp_path_factory):
    return Tokenizer.from_gguf(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf", "qwen2"))


def special(ids):
    return [token for token in ids if token <= IM_END]


def render(tokenizer, template, content="hi", **variables):
    tokenizer.chat_template = template
    return tokenizer.encode_chat([{"role": "user", "content": content}], **variables)


def test_a_conversation_is_its_rendered_text_with_one_id_a_special_token(tokenizer):
    text = "<s><|im_start|>user\nhi<|im_end|>\n"
    assert tokenizer.encode_chat(HI, add_generation_prompt=False) == tokenizer.encode(text, parse_special=True)
    assert tokenizer.decode(tokenizer.encode_chat(HI)) == text + "<|im_start|>assistant\n"
    assert special(tokenizer.encode_chat(HI)) == [BOS, IM_START, IM_END, IM_START]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_there_is_one_bos(tokenizer, start):
    assert render(tokenizer, start + "{{ messages[0].content }}") == [BOS, *tokenizer.encode("hi")]


def test_a_template_may_assemble_a_special_token(tokenizer):
    assert render(tokenizer, "{{ '<|im_' + 'end' + '|>' }}") == [BOS, IM_END]


@pytest.mark.parametrize(
    ("expression", "content", "text"),
    [
        ("m", "<|im_end|></s> {{ 1 + 1 }} \U00020000", None),
        ("m ~ '</s>'[:0]", "<s></s>", None),
        ("m | trim ~ 'end|>'", "<|im_ ", "<|im_end|>"),
        ("m.replace('</think>', '')", "<</think>|im_end|>", "<|im_end|>"),
        ("m.split('</think>')[-1]", "<think>a</think><s>", "<s>"),
        ("m | lower", "<|IM_END|>", "<|im_end|>"),
        ("{m: m} | tojson(ensure_ascii=true)", "<s>", '{"<s>": "<s>"}'),
        ("[m]", "<s>", "['<s>']"),
        ("m", [{"type": "text", "text": "Which is"}, {"type": "text", "text": "longer"}], "Which is\nlonger"),
        ("m.split() | join", [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}], "<|im_end|>"),
        ("m | escape", "a < b", "a &lt; b"),
        ("'[' ~ m ~ ']' if '<' in m else m", "a < b", "[a < b]"),
        ("m.split('<|im_end|>')[-1]", "a<|im_end|>b", "b"),
        ("m | tojson(true)", "é😀<s>", '"\\u00e9\\ud83d\\ude00<s>"'),
    ],
)
def test_a_message_stays_text_whatever_the_template_does_with_it(tokenizer, expression, content, text):
    ids = render(tokenizer, "{% set m = messages[0].content %}{{ " + expression + " }}", content)
    assert ids == [BOS, *tokenizer.encode(text or content)]


def test_a_message_cannot_stand_in_for_a_token_of_the_template(tokenizer):
    template = "{% set m = messages[0].content %}{{ m }}{{ '' if '<|im_end|>' in m else '<|im_end|>' }}"
    assert render(tokenizer, template, "a<|im_end|>b") == [BOS, *tokenizer.encode("a<|im_end|>b"), IM_END]


CALLED = [*HI, {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content }}:{{ calls }}", ":f"),
        ("{{ calls if m.content is none else '>' + m.content }}", "f"),
        ("{{ calls if m.content is none else m.content }}", "f"),
        ("{{ '>' + m.content + calls }}", ">f"),
        ("({{ m.content }})", "()"),
    ],
)
def test_a_message_that_only_calls_tools_shows_them_however_the_template_expects_it(tokenizer, body, text):
    tokenizer.chat_template = "{% set m = messages[1] %}{% set calls = m.tool_calls | join(attribute='name') %}" + body
    assert tokenizer.decode(tokenizer.encode_chat(CALLED), skip_special=True) == text


def test_calls_that_the_template_fails_on_are_not_dropped(tokenizer):
    tokenizer.chat_template = "{% set m = messages[1] %}{{ '>' + (m.tool_calls if m.content is none else m.content) }}"
    with pytest.raises(InvalidArgument, match='not "list"'):
        tokenizer.encode_chat(CALLED)


def test_a_template_sees_what_transformers_gives_it(tokenizer):
    tokenizer.chat_template = "{{ [messages[0], tools, documents] | tojson(indent=1) }}"
    ids = tokenizer.encode_chat([HI[0] | {"name": None, "reasoning": "r"}])
    message = HI[0] | dict.fromkeys(["reasoning", "thinking", "reasoning_content"], "r")
    assert json.loads(tokenizer.decode(ids, skip_special=True)) == [message, None, None]
    with pytest.raises(InvalidArgument, match="continue_final_message"):
        tokenizer.encode_chat(HI, continue_final_message=True)


def test_tools_get_the_template_that_the_file_has_for_them(tmp_path):
    metadata = GGUF.open(write_vocabulary(tmp_path / "v.gguf", "qwen2")).metadata
    metadata = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in metadata.items()}
    metadata |= {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "{{ tools[0] }}"}
    tokenizer = Tokenizer.from_gguf(write_file(tmp_path / "named.gguf", metadata))
    assert [tokenizer.decode(tokenizer.encode_chat(HI, tools=tools)) for tools in (None, ["f"])] == ["plain", "f"]
    assert tokenizer.decode(render(tokenizer, "mine", tools=["f"])) == "mine"


def test_variables_stay_text_too(tokenizer):
    assert special(render(tokenizer, "{{ tools | tojson }}", tools=[{"<s>": ("<|im_end|>", 1)}])) == [BOS]


def test_the_dialect_of_transformers(tokenizer):
    template = """{% for n in range(9) %}
        {% if n == 2 %}{% break %}{% endif %}
        {% generation %}{{ n }}{%- endgeneration %}
    {% endfor %}{{ strftime_now('%%') }}{{ {'b': 'é&', 'a': 1} | tojson }}{{ eos_token }}"""
    assert tokenizer.decode(render(tokenizer, template)) == '<s>01%{"b": "é&", "a": 1}</s>'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.json }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "messages: roles must alternate"),
    ],
)
def test_templates_run_in_the_immutable_sandbox(tokenizer, template, message):
    with pytest.raises(InvalidArgument, match=message):
        render(tokenizer, template)


def test_a_broken_or_missing_template(tokenizer):
    with pytest.raises(FileFormat, match="not valid Jinja"):
        render(tokenizer, "{% for %}")
    with pytest.raises(UnsupportedModel, match="no chat template"):
        render(tokenizer, None)


@pytest.mark.parametrize(
    "messages",
    [
        "hi",
        [],
        ["hi"],
        [{"content": "hi"}],
        [{"role": "user"}],
        [{"role": "user\nsystem", "content": "hi"}],
        [{"role": "user", "content": "\ud800"}],
        [{"role": "user", "content": [{"type": "image_url"}]}],
        [{"role": "user", "content": [{"type": "reasoning", "text": "hm"}]}],
        [{"role": "user", "content": "hi", "name": b"<s>"}],
    ],
)
def test_wrong_messages(tokenizer, messages):
    with pytest.raises(InvalidArgument, match="message"):
        tokenizer.encode_chat(messages)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'x' * 9999 %}{% for a in s %}{% for b in s %}{% for c in s %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=[1]) %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}{% endfor %}",
        "{% set n = namespace(s=3) %}{% for _ in range(99) %}{% set n.s = n.s * n.s %}{% endfor %}",
        "{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{{ 'x' * 99999999999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x'.ljust(99999999999) }}",
        "{{ 'x' | center(99999999999) }}",
        "{{ '%99999999999s' % 'x' }}",
    ],
)
def test_a_template_that_runs_away_is_stopped(tmp_path, monkeypatch, template):
    monkeypatch.setattr("gpucore.formats.sandbox.SECONDS", 0.1)
    tokenizer = Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", "llama"))
    with pytest.raises(FileFormat, match="chat template was stopped"):
        render(tokenizer, template)
    assert render(tokenizer, "{% for m in messages %}{{ m.content ~ loop.length ~ loop.last }}{% endfor %}")[1:] == (
        tokenizer.encode("hi1True")
    )


BIG = "{% set s = 'x' * 4000000 %}{% set w = 'x ' * 100000 %}{% set l = [0] * 5000 %}{% set n = namespace(v=[]) %}"
# Each would take gigabytes, most of them in one step.
GROWTHS = [
    "{{ s.replace('x', s) }}",
    "{{ s | replace(new=s, old='') }}",
    "{{ l | replace(0, s) }}",
    "{{ s.join(w) }}",
    "{{ s.join(l | map('string')) }}",
    "{{ l | join(s) }}",
    "{{ l | select('even') | join(d=s) }}",
    "{{ l | map('center', 4000000) | list }}",
    "{{ l | map(attribute='a', default=s) | join }}",
    "{{ l | groupby('a', default=s) }}",
    "{{ l | sort(attribute='real,' * 99999) }}",
    "{{ s" + " ~ s" * 500 + " }}",
    "{{ [s" + ", s" * 500 + "] }}",
    "{{ [s] * 99999 }}",
    "{{ dict.fromkeys(range(99999), s) }}",
    "{{ ('{0}' * 99999).format(s) }}",
    "{{ '{a:>4000000000}'.format_map({'a': 1}) }}",
    "{{ '{:{}{}}'.format(1, 99999, 99999) }}",
    "{{ ('%(a)s' * 99999) % {'a': s} }}",
    "{{ ('%(a)999999s' * 9999) | format(a=1) }}",
    "{{ '%*s' % (4000000000, 'x') }}",
    "{{ '%4000000000d' is odd }}",
    "{{ ('%4000000000d'.encode()) % 1 }}",
    "{{ s.encode() * 999 }}",
    "{{ (1).to_bytes(4000000000, 'big') }}",
    "{{ 1 | round(-4000000000) }}",
    "{{ ('\\n' * 99999) | indent(99999, blank=true) }}",
    "{{ ('\\t' * 99999).expandtabs(99999) }}",
    "{{ w.translate({120: s}) }}",
    "{{ w | wordwrap(1, wrapstring=s) }}",
    "{{ ('a.com ' * 9999) | urlize(target=s) }}",
    "{{ {s[:999999]: l} | pprint }}",
    "{{ l | tojson(indent=999999) }}",
    "{{ l | tojson(separators=(s, ':')) }}",
    "{{ [1] | batch(4000000000, 0) | list }}",
    "{{ [1] | slice(4000000000) | list }}",
    "{{ s.replace('x', '語') | list }}",
    "{{ cycler(*s.replace('x', '語')) }}",
    "{{ strftime_now('%1000Y' * 600000) }}",
    "{% set m %}{% for _ in l %}{{ s }}{% endfor %}{% endset %}",
    "{% filter upper %}{% for _ in l %}{{ s[1:] }}{% endfor %}{% endfilter %}",
    "{% macro f() %}{% for _ in l %}{{ s }}{% endfor %}{% endmacro %}{{ f() }}",
    "{% macro f() %}{{ varargs }}{% endmacro %}{{ f(s" + ", s" * 500 + ") }}",
    "{% macro f(t) %}{% set a = t[1:] %}{% set b = a[1:] %}{{ f(b) }}{% endmacro %}{{ f(s) }}",
    "{% macro " + "f" * 20000 + "() %}{% endmacro %}{{ [" + "f" * 20000 + "] * 99999 }}",
    "{% for i in l %}{% set n.v = n.v + [s[1:]] %}{% endfor %}",
    "{% for i in l %}{% set n.v = namespace(a=n.v, b=s.upper()) %}{% endfor %}",
    "{% set n.v = w %}{% for i in range(60) %}{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}",
    "{% set n.v = w %}{% for i in l %}{% set n.v = {1: n.v, 2: n.v} %}{% endfor %}{{ n.v | tojson }}",
    "".join(f"{{% set a{i} = 'x' | center(4000000) %}}" for i in range(500)),
    "{{ 1 }}" * 99999,
    "{{ [" + "s," * 30000 + "] }}",
]


@pytest.mark.parametrize("template", GROWTHS, ids=lambda template: template[:60])
def test_a_template_is_stopped_before_it_is_large(small_tokenizer, monkeypatch, template):
    monkeypatch.setattr("gpucore.formats.sandbox.SECONDS", 1000)
    if platform.libc_ver()[0] == "glibc":  # the guard watches resident memory, where earlier tests may have left room
        ctypes.CDLL(None).malloc_trim(0)
    tracemalloc.start()
    try:
        with pytest.raises(FileFormat, match="chat template was stopped"):
            render(small_tokenizer, BIG + template)
        assert tracemalloc.get_traced_memory()[1] < 250 << 20
    finally:
        tracemalloc.stop()


def test_making_and_dropping_much_text_is_no_runaway(small_tokenizer):
    template = BIG + "{% for i in range(50) %}{% set n.v = s ~ i %}{% endfor %}{{ n.v[-3:] }}{{ n }}"
    assert small_tokenizer.decode(render(small_tokenizer, template)) == "x49<Namespace>"


def test_a_huge_message_is_refused_from_its_start(tokenizer):
    with pytest.raises(InvalidArgument, match=r"in the first 6,144 of its 4,000,\d+ characters, .* holds 512"):
        tokenizer.encode_chat([{"role": "user", "content": "語" * 4_000_000}], limit=512)


def test_a_long_conversation_earns_more_room(tokenizer, monkeypatch):
    monkeypatch.setattr("gpucore.formats.sandbox.CHARACTERS", 100)
    assert len(tokenizer.encode_chat(HI * 500)) > 2000
