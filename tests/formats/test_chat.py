import pytest

pytest.importorskip("gguf")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument, UnsupportedModel
from gpucore.formats.tokenizer import Tokenizer
from support.gguf_models import write_vocabulary

BOS, IM_START, IM_END = 1, 3, 4
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["llama", "mistral"])
def tokenizer(request, tmp_path):
    return Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", request.param))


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
        ("m", [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}], "<|im_end|>"),
    ],
)
def test_a_message_stays_text_whatever_the_template_does_with_it(tokenizer, expression, content, text):
    ids = render(tokenizer, "{% set m = messages[0].content %}{{ " + expression + " }}", content)
    assert ids == [BOS, *tokenizer.encode(text or content)]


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


def test_a_long_conversation_earns_more_room(tokenizer, monkeypatch):
    monkeypatch.setattr("gpucore.formats.sandbox.CHARACTERS", 100)
    assert len(tokenizer.encode_chat(HI * 500)) > 2000
