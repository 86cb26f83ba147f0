import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument, UnsupportedModel
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind
from support.fuzzing import fuzz
from support.gguf_models import write_vocabulary

SHARED = pathlib.Path(__file__).parents[3] / "shared" / "vocab"
BOS, EOS, IM_START, IM_END = 1, 2, 3, 4
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module", params=["llama", "qwen2", "mistral", "gemma3"])
def tokenizer(request, tmp_path_factory):
    return Tokenizer.from_gguf(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf", request.param))


@pytest.fixture
def build(tmp_path):
    return lambda *args, **metadata: Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", *args, **metadata))


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_the_cases_of_llama_cpp(name):
    path = SHARED / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("needs ../shared")
    tokenizer = Tokenizer.from_gguf(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [[int(word) for word in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@seeded
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from(["<s>", " "])))
def test_text_survives_the_round_trip(tokenizer, parts):
    text = "".join(parts)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "LL", " 1234", " fooBar", ".", "\n"]),
        ("smollm", ["I", "'", "LL", " ", "1", "2", "3", "4", " fooBar", ".", "\n"]),
        ("llama-bpe", ["I", "'LL", " ", "123", "4", " fooBar", ".\n"]),
        ("qwen2", ["I", "'LL", " ", "1", "2", "3", "4", " fooBar", ".\n"]),
        ("tekken", ["I", "'LL", " ", "1", "2", "3", "4", " foo", "Bar", ".\n"]),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(build, pre, words):
    # With every stretch of the text as a token, only the pre-tokenizer keeps words apart.
    text = "".join(words)
    spelled = text.replace(" ", "Ġ").replace("\n", "Ċ")
    stretches = sorted({spelled[i:j] for j in range(len(text) + 1) for i in range(j - 1)})
    merges = [f"{stretch[:cut]} {stretch[cut:]}" for stretch in stretches for cut in range(1, len(stretch))]
    new = [stretch for stretch in stretches if stretch not in ("Ġf", "fo")]
    tokenizer = build("llama", dict.fromkeys(new, Kind.NORMAL), pre=pre, merges=merges)
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == words


def test_special_text_is_text_unless_asked(tokenizer):
    assert min(tokenizer.encode("<s>a<|im_end|>")) > IM_END
    assert tokenizer.encode("<s>a<|im_end|>", parse_special=True) == [BOS, *tokenizer.encode("a"), IM_END]
    assert tokenizer.decode([BOS, *tokenizer.encode("a"), IM_END], skip_special=True) == "a"


def test_bos_and_eos_are_added_once_and_only_if_the_model_wants_them(build):
    tokenizer = build("llama", add_eos_token=True)
    expected = [BOS, *tokenizer.encode("a"), EOS]
    assert tokenizer.encode("a", add_special=True) == tokenizer.encode("<s>a</s>", True, True) == expected
    assert build("qwen2").encode("", add_special=True) == []


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_added_words_are_always_whole_and_the_longest_wins(build, family):
    tokenizer = build(family, dict.fromkeys(["<think>", "\n", "\n\n", "é x", "<|old|>"], Kind.USER_DEFINED))
    ids = tokenizer.encode("<think>\n\n\né x")
    assert ids == [512, 514, 513, 515]
    assert tokenizer.decode(ids, skip_special=True) == "<think>\n\n\né x"
    assert 516 not in tokenizer.encode("<|old|>")
    assert tokenizer.encode("<|old|>", parse_special=True) == [516]


def test_the_end_of_a_turn_ends_generation(build):
    assert build("llama").end_ids == {EOS, IM_END}
    extra = {"<end_of_turn>": Kind.USER_DEFINED, "[DONE]": Kind.CONTROL, "<eos>": Kind.NORMAL}
    assert build("gemma3", extra, eot_token_id=513).end_ids == {EOS, IM_END, 512, 513}


def test_an_ordinary_token_named_as_bos_stays_ordinary(build):
    (comma,) = build("qwen2").encode(",")
    assert build("qwen2", bos_token_id=comma).decode([comma], skip_special=True) == ","


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"pre": "falcon"}, UnsupportedModel, "pre-tokenizer 'falcon'"),
        ({"pre": None}, UnsupportedModel, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, UnsupportedModel, "tokenizer model 'rwkv'"),
        ({"merges": None}, FileFormat, "lacks the metadata tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, FileFormat, "cannot be loaded"),
        ({"token_type": [1]}, FileFormat, "512 tokens, but 1 entries"),
    ],
)
def test_what_is_unknown_is_refused_by_name(build, metadata, error, message):
    with pytest.raises(error, match=message):
        build("llama", **metadata)


def test_wrong_arguments(tokenizer):
    for text in (b"bytes", None, "\ud800"):
        with pytest.raises(InvalidArgument, match="the text"):
            tokenizer.encode(text)
    for token in (-1, 512, 1.0, "a"):
        with pytest.raises(InvalidArgument, match="0 to 511"):
            tokenizer.decode([token])
    with pytest.raises(InvalidArgument, match="a list of token ids"):
        tokenizer.decode(5)
    for stop in ("", ["a", 1], 5):
        with pytest.raises(InvalidArgument, match="stop"):
            tokenizer.stream(stop=stop)


class TestStreams:
    def test_a_character_split_over_tokens_comes_whole(self, tokenizer):
        stream = tokenizer.stream()
        assert [stream.push(token) for token in np.array(tokenizer.encode("😀"))][-4:] == ["", "", "", "😀"]
        assert tokenizer.decode(tokenizer.encode("a😀")[:-1]) == "a\ufffd"

    def test_a_continuation_keeps_its_space(self, tokenizer):
        prompt, ids = tokenizer.encode("one"), tokenizer.encode("one two")
        assert tokenizer.decode(ids[len(prompt) :], after=prompt) == " two"

    @seeded
    @given(st.text("ab é😀", max_size=30), st.lists(st.text("ab é😀", min_size=1, max_size=4), max_size=3))
    def test_a_stop_string_never_leaks(self, tokenizer, text, stops):
        stream = tokenizer.stream(stop=stops)
        joined = "".join(map(stream.push, tokenizer.encode(text))) + stream.finish()
        ends = [(end, end - len(stop)) for end in range(31) for stop in stops if text[:end].endswith(stop)]
        assert (joined, stream.stopped) == ((text[: min(ends)[1]], True) if ends else (text, False))

    def test_text_is_held_no_longer_than_it_must_be(self, build):
        tokenizer = build("llama")
        stream = tokenizer.stream(stop="XYZ")
        assert [stream.push(token) for token in tokenizer.encode("AXYXB")] == ["A", "", "", "XY", "XB"]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_fuzz(tmp_path, family):
    assert 20 < fuzz("support.gguf_models:use_tokenizer", write_vocabulary(tmp_path / "v.gguf", family), 600) < 500
