import json
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument, UnsupportedModel
from gpucore.formats.gguf import GGUF
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind
from support.fuzzing import fuzz
from support.gguf_models import write_file, write_vocabulary
from support.llama_cpp import llama_cpp

SHARED = pathlib.Path(__file__).parents[3] / "shared" / "vocab"
BOS, EOS, IM_START, IM_END = 1, 2, 3, 4
NEXT_CASE = "\n__ggml_vocab_test__\n"
ENDS = {
    "gpt-2": "<|endoftext|>",
    "llama-spm": "</s>",
    "gemma-4": "<eos> <turn|> <|tool_response>",
    "phi-3": "<|endoftext|> <|end|>",
    "qwen35": "<|endoftext|> <|im_end|>",
    "refact": "<|endoftext|> <reponame> <fim_pad>",
}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module", params=["llama", "qwen2", "mistral", "gemma3"])
def tokenizer(request, tmp_path_factory):
    return Tokenizer.from_gguf(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf", request.param))


@pytest.fixture
def build(tmp_path):
    return lambda *args, **metadata: Tokenizer.from_gguf(write_vocabulary(tmp_path / "v.gguf", *args, **metadata))


@pytest.mark.parametrize("name", ENDS)
def test_the_cases_of_llama_cpp(name):
    path = SHARED / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("needs ../shared")
    tokenizer = Tokenizer.from_gguf(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(NEXT_CASE).split(NEXT_CASE)
    expected = [[int(word) for word in line.split()] for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert {tokenizer.decode([index]) for index in tokenizer.end_ids} == set(ENDS[name].split())


def keys_of(path):
    metadata = GGUF.open(path).metadata
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in metadata.items()}


@pytest.mark.slow
@pytest.mark.parametrize("pre", ["gpt-4o", "tekken", "lfm2", "dbrx", "smaug-bpe", "refact", "qwen35"])
def test_llama_cpp_cuts_words_as_we_do(tmp_path, pre):
    """Most have no vocabulary among its files, so each gets Llama 3's."""
    texts = SHARED / "ggml-vocab-qwen35.gguf.inp"
    if not texts.exists():
        pytest.skip("needs ../shared")
    path = write_file(tmp_path / "v.gguf", keys_of(SHARED / "ggml-vocab-llama-bpe.gguf") | {"tokenizer.ggml.pre": pre})
    printed = llama_cpp("tokenize", "-m", path, "-f", texts, "--ids", "--no-escape", "--log-disable")
    assert Tokenizer.from_gguf(path).encode(texts.read_bytes().decode(), True) == json.loads(printed.splitlines()[0])


def test_phi3s_special_tokens_swallow_the_space_after_them(tmp_path):
    keys = keys_of(write_vocabulary(tmp_path / "llama.gguf", "mistral"))
    tokenizer = Tokenizer.from_gguf(write_file(tmp_path / "phi3.gguf", keys | {"general.architecture": "phi3"}))
    assert tokenizer.encode("<|im_start|>\n a", parse_special=True) == [IM_START, *tokenizer.encode("a")]
    assert tokenizer.encode("<s>\n a", parse_special=True) == [BOS, *tokenizer.encode("\n a")]


def test_gemma4_goes_by_its_merges_and_always_has_a_bos(build):
    tokenizer = build("gemma3", model="gemma4", merges=["b c", "a b"], add_bos_token=False)
    pieces = [tokenizer.decode([index]) for index in tokenizer.encode("abc ab", add_special=True)]
    assert pieces == ["<s>", "a", "bc", " ", "ab"]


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
        ("falcon3", ["I", "'LL", " ", "123", "4", " fooBar", ".\n"]),
        ("deepseek-coder", ["I", "'", "LL", " ", "1", "2", "3", "4", " fooBar", ".", "\n"]),
        ("deepseek-llm", ["I", "'", "LL", " ", "1234", " fooBar", ".", "\n"]),
        ("deepseek-v3", ["I", "'LL", " ", "123", "4", " fooBar", ".\n"]),
        ("gpt-4o", ["I'LL", " ", "123", "4", " foo", "Bar", ".\n"]),
        ("seed-coder", ["I", "'LL", " ", "1", "2", "3", "4", " fooBar", ".", "\n"]),
        ("viking", ["I'LL", " ", "1", "2", "3", "4", " fooBar", ".\n"]),
        ("tekken-num3", ["I", "'LL", " ", "1", "234", " foo", "Bar", ".\n"]),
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


def test_the_end_of_a_file_ends_generation(build):
    ends = dict.fromkeys(["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], Kind.USER_DEFINED)
    others = dict.fromkeys(["<|fim_middle|>", "<a>", "<b>"], Kind.CONTROL)
    assert build("qwen2", ends | others).end_ids == {EOS, IM_END, 512, 513, 514}
    assert build("qwen2", others, fim_sep_token_id=513, eos_token_ids=[EOS, 514]).end_ids == {EOS, IM_END, 513, 514}


def test_the_end_of_a_message_need_not_end_the_turn(build):
    assert 512 in build("qwen2", {"<|end|>": Kind.CONTROL}).end_ids
    harmony = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], Kind.CONTROL)
    assert build("qwen2", harmony).end_ids == {EOS, IM_END, 513, 514}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_keys_that_change_nothing_are_let_through(build, family):
    keys = {"padding_token_id": 0, "add_sep_token": False, "clean_spaces": True, "normalizer.lowercase": False}
    assert build(family, **keys).encode("A b") == build(family).encode("A b")


@pytest.mark.parametrize(("scheme", "spaced"), [("always", " a| b| c"), ("first", " a|b| c"), ("never", "a|b| c")])
def test_a_file_says_which_runs_get_a_space(build, scheme, spaced):
    tokenizer = build("mistral", **{"metaspace.prepend_scheme": scheme})
    spelled = map(tokenizer.stream().bytes_of, tokenizer.encode("a<s>b<s> c", parse_special=True))
    assert b"".join(spelled).decode() == spaced.replace("|", "<s>")


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_text_is_composed_if_the_file_says_so(build, family):
    assert build(family, **{"normalizer.nfc": True}).encode("e\u0301") == build(family).encode("é")


@pytest.mark.parametrize("text", ["x", "語", " ", "<|"])
def test_a_huge_text_is_refused_from_its_start(tokenizer, text):
    with pytest.raises(InvalidArgument, match=r"in the first 6,144 of its .* characters, but the context holds 512"):
        tokenizer.encode(text * 4_000_000, parse_special=True, limit=512)


def test_a_long_text_of_few_tokens_is_within_the_limit(build):
    tokenizer = build("qwen2", {"=" * 100: Kind.USER_DEFINED})
    assert tokenizer.encode("=" * 50_000, limit=512) == [512] * 500
    assert tokenizer.encode("ab\n" * 999) == tokenizer.encode("ab\n") * 999


def test_an_assignment_works_or_raises(build, tmp_path):
    tokenizer, file = build("llama"), GGUF.open(tmp_path / "v.gguf")
    for target, name in [(tokenizer, "eos_id"), (tokenizer, "end_ids"), (tokenizer.stream(), "decoded")]:
        for attribute in (name, "misspelt"):
            with pytest.raises(AttributeError):
                setattr(target, attribute, 1)
    with pytest.raises(InvalidArgument, match="chat_template must be a str"):
        tokenizer.chat_template = tmp_path
    for mapping in (file.metadata, file.tensors):
        with pytest.raises(TypeError):
            mapping["key"] = 1


def test_an_ordinary_token_named_as_bos_stays_ordinary(build):
    (comma,) = build("qwen2").encode(",")
    assert build("qwen2", bos_token_id=comma).decode([comma], skip_special=True) == ","


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"pre": "novel"}, UnsupportedModel, "pre-tokenizer 'novel'"),
        ({"normalizer.lowercase": True}, UnsupportedModel, "tokenizer.ggml.normalizer.lowercase is True"),
        ({"remove_extra_whitespaces": True}, UnsupportedModel, "remove_extra_whitespaces"),
        ({"metaspace.prepend_scheme": "first"}, UnsupportedModel, "prepend_scheme"),
        ({"banned_tokens": [7, 8]}, UnsupportedModel, r"banned_tokens is \[7, 8\]"),
        ({"not_yet_invented": 0}, UnsupportedModel, "not_yet_invented"),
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

    @pytest.mark.parametrize(
        ("stop", "text"),
        [
            ("<|im_start|>", "AB"),
            ("B<|im_start|>C", "A"),
            ("<|im_start|>CD<s>", "AB"),
            ("<|im_", "AB"),
            ("BC", "A"),
            ("<s>", "ABCD"),
            ("start", None),
            ("<|im_start|>X", None),
        ],
    )
    def test_a_stop_string_can_name_a_special_token(self, tokenizer, stop, text):
        stream, offsets, pieces = tokenizer.stream(stop=stop, skip_special=True), [], []
        for token in tokenizer.encode("AB<|im_start|>CD<s>E", parse_special=True):
            pieces.append(stream.push(token))
            offsets.append(stream.decoded)
        assert ("".join(pieces) + stream.finish(), stream.stopped) == (text or "ABCDE", text is not None)
        assert offsets == sorted(offsets) and offsets[-1] == len("ABCDE")

    def test_text_is_held_no_longer_than_it_must_be(self, build):
        tokenizer = build("llama")
        stream = tokenizer.stream(stop="XYZ")
        assert [stream.push(token) for token in tokenizer.encode("AXYXB")] == ["A", "", "", "XY", "XB"]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_fuzz(tmp_path, family):
    assert 20 < fuzz("support.gguf_models:use_tokenizer", write_vocabulary(tmp_path / "v.gguf", family), 600) < 500
