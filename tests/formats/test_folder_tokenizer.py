"""A decoder's tokenizer from a Hugging Face folder, against `transformers` and against its twin in GGUF."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")

from gpucore.core.errors import FileFormat, InvalidArgument, ShapeMismatch, UnsupportedModel
from gpucore.formats.files import Folder
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.tokenizer_files import metaspace
from support.encoder_models import edit_json, paragraphs
from support.gguf_models import write_vocabulary
from support.hf_decoders import BYTE_LEVEL, added_token, template, write_tokenizer

BOS, EOS, IM_START, IM_END, SIZE = 1, 2, 3, 4, 512
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi,  café 東京 1234!\n"}]
TEXTS = ["", " ", "a", " a", "  a  b ", "I'LL pay 12345.\r\n\n\tx", "e\u0301 é 🦙 東京", "a▁b", *paragraphs()[:30]]
WITH_TOKENS = ["<s>a", "<s> a</s> b</s>c", "a <|im_end|>\n b", "a<w>b <w> c", "a  <left>  b  <right>  c", "<s>x▁▁y   z"]
GEMMA_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
# The family of the vocabulary, and changes to tokenizer.json and to tokenizer_config.json.
LAYOUTS = {
    "llama 3": ("llama", {}, {}),
    "qwen": ("qwen2", {"normalizer": {"type": "NFC"}}, {}),
    "bytes after a space": ("qwen2", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True, "use_regex": True}}, {}),
    "phi 3": ("mistral", {}, {}),
    "llama 2": ("mistral", {}, LLAMA | {"legacy": False}),
    "legacy": ("mistral", {}, LLAMA | {"legacy": True}),
    "yi": ("mistral", {}, LLAMA | {"add_prefix_space": False}),
    "mistral": ("mistral", {"normalizer": None, "pre_tokenizer": metaspace("first", split=False)}, {}),
    "words": ("mistral", {"normalizer": None, "pre_tokenizer": metaspace("always")}, {}),
    "gemma": ("gemma3", {"pre_tokenizer": GEMMA_SPLIT}, {"tokenizer_class": "GemmaTokenizer"}),
    "with an eos": ("llama", {"post_processor": template([("<s>", BOS)], [("</s>", EOS)])}, {}),
}


def write(folder, family="llama", file=None, config=None, added=()):
    write_tokenizer(folder, write_vocabulary(folder / "twin.gguf", family))
    listed = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[*listed, *added], **file or {})
    edit_json(folder / "tokenizer_config.json", **config or {})
    return folder


def assert_agrees(ours, theirs, texts):
    for text in texts:
        ids = ours.encode(text, parse_special=True)
        assert ids == theirs.encode(text, add_special_tokens=False), text
        assert ours.encode("x" + text + "x", True, True) == theirs.encode("x" + text + "x"), text
        if "<" not in text:  # after a whole token, transformers keeps the space that encoding added
            assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False), text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_agrees_with_transformers(tmp_path, layout):
    transformers = pytest.importorskip("transformers")
    words = {"<w>": {}, "<left>": {"lstrip": True}, "<right>": {"rstrip": True, "special": True}, "▁▁": {}}
    added = [added_token(SIZE + at, text, **flags) for at, (text, flags) in enumerate(words.items())]
    folder = write(tmp_path, *LAYOUTS[layout], added)
    ours, theirs = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert_agrees(ours, theirs, TEXTS + WITH_TOKENS)
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def test_real_tokenizers_agree_with_transformers(name):
    transformers = pytest.importorskip("transformers")
    try:
        folder = Folder(name).file("tokenizer.json").parent
    except FileFormat as error:
        pytest.skip(f"needs {name}: {error}")
    ours, theirs = Tokenizer.load(name), transformers.AutoTokenizer.from_pretrained(folder)
    assert_agrees(ours, theirs, [*TEXTS, *paragraphs()[30:500], f"a{theirs.eos_token} b"])
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for tools in (None, [{"type": "function", "function": {"name": "add", "parameters": {}}}]) * bool(
        ours.chat_template
    ):
        expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(CHAT, tools=tools) == expected


@pytest.fixture(scope="module", params=["llama", "qwen2", "mistral", "gemma3"])
def twins(request, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("twins"), request.param)
    return Tokenizer.load(folder), Tokenizer.load(folder / "twin.gguf")


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from(["<s>", " ", "<|im_end|>", "abc"])))
def test_it_is_the_same_as_from_gguf(twins, parts):
    text = "".join(parts)

    def results(tokenizer):
        ids = tokenizer.encode(text, True, True)
        chat = tokenizer.encode_chat([{"role": "user", "content": text}])
        assert chat.count(IM_END) == 1
        return ids, tokenizer.encode(text), chat, tokenizer.decode(ids, skip_special=True), tokenizer.end_ids

    assert results(twins[0]) == results(twins[1])


def test_stops_and_limits(twins):
    tokenizer = twins[0]
    stream = tokenizer.stream(stop="é!")
    assert "".join(map(stream.push, tokenizer.encode("a café! b"))) == "a caf"
    with pytest.raises(InvalidArgument, match="context holds 10"):
        tokenizer.encode("a b " * 100_000, limit=10)


def test_merges_never_make_a_special_token_of_text(tmp_path):
    plain = Tokenizer.load(write(tmp_path, "mistral"))
    (merged,) = plain.encode("a")
    tokenizer = Tokenizer.load(write(tmp_path, "mistral", added=[added_token(merged, "▁a", special=True)]))
    assert merged not in tokenizer.encode("a")
    assert tokenizer.decode(tokenizer.encode("a"), skip_special=True) == "a"


def test_only_the_first_space_is_dropped_where_only_it_was_added(tmp_path):
    tokenizer = Tokenizer.load(write(tmp_path, *LAYOUTS["mistral"], [added_token(SIZE, "<w>")]))
    assert tokenizer.decode(tokenizer.encode("a<w> b", True), skip_special=True) == "a<w> b"


def test_an_added_run_of_spaces_decodes_as_spaces(tmp_path):
    assert Tokenizer.load(write(tmp_path, "gemma3", added=[added_token(SIZE, "▁▁")])).decode([SIZE]) == "  "


def test_the_generation_config_overrules_the_models_ends(tmp_path):
    folder = write(tmp_path)
    edit_json(folder / "config.json", text_config={"eos_token_id": 302})
    assert Tokenizer.load(folder).end_ids == {EOS, IM_END, 302}
    edit_json(folder / "generation_config.json", eos_token_id=[300, 301, 10**6])
    tokenizer = Tokenizer.load(folder)
    assert (tokenizer.eos_id, tokenizer.end_ids) == (EOS, {EOS, IM_END, 300, 301})


@pytest.mark.parametrize(("processor", "expected"), [(None, [BOS]), (BYTE_LEVEL, [])])
def test_the_settings_add_a_bos_only_if_the_file_says_nothing(tmp_path, processor, expected):
    folder = write(tmp_path, file={"post_processor": processor}, config={"add_bos_token": True})
    assert Tokenizer.load(folder).encode("", True) == expected


def test_there_is_an_id_for_each_embedding(tmp_path):
    folder = write(tmp_path, added=[added_token(SIZE, "<image>", special=True)])
    edit_json(folder / "config.json", vocab_size=600)
    tokenizer = Tokenizer.load(folder)
    assert (len(tokenizer), tokenizer.decode([599, SIZE, 513])) == (600, "<image>")
    edit_json(folder / "config.json", vocab_size=SIZE)
    assert max(Tokenizer.load(folder).encode("<image>", parse_special=True)) < SIZE
    edit_json(folder / "tokenizer_config.json", eos_token="<image>")
    with pytest.raises(ShapeMismatch, match="'<image>', beyond the model's 512"):
        Tokenizer.load(folder)
    edit_json(folder / "config.json", vocab_size=500)
    with pytest.raises(ShapeMismatch, match="beyond the model's 500"):
        Tokenizer.load(folder)


def test_each_place_for_a_template_overrules_the_last(tmp_path):
    def rendered():
        tokenizer = Tokenizer.load(tmp_path)
        return [tokenizer.decode(tokenizer.encode_chat(CHAT, tools=tools)) for tools in (None, [])]

    write(tmp_path, "qwen2", config={"chat_template": None, "boi_token": {"content": "<|im_start|>"}})
    with pytest.raises(UnsupportedModel, match="no chat template"):
        rendered()
    edit_json(tmp_path / "chat_template.json", chat_template="a{{ boi_token }}")
    assert rendered() == ["a<|im_start|>"] * 2
    named = [{"name": "tool_use", "template": "c"}, {"name": "default", "template": "b"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert rendered() == ["b", "c"]
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffd\r\né".encode())
    assert rendered() == ["d\né"] * 2
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("e")
    assert rendered() == ["d\né", "e"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"config": {"do_lower_case": True}}, "do_lower_case"),
        ({"config": {"fix_mistral_regex": True}}, "fix_mistral_regex"),
        ({"config": {"add_prefix_space": True}}, "add_prefix_space"),
        ({"config": {"auto_map": {"AutoTokenizer": ["own.Code", None]}}}, "auto_map"),
        ({"file": {"model": {"type": "Unigram", "vocab": []}}}, "neither byte-level nor"),
        ({"file": {"pre_tokenizer": None}}, "neither a ByteLevel step"),
        ({"file": {"decoder": {"type": "CTC"}}}, "CTC"),
        ({"file": {"post_processor": template([("<s>", BOS), ("</s>", EOS)])}}, "several tokens"),
        ({"family": "mistral", "file": {"pre_tokenizer": {"type": "Whitespace"}}}, "Whitespace"),
        ({"family": "mistral", "added": [added_token(SIZE, "w", normalized=True)]}, "normalized"),
        ({"added": [added_token(SIZE, "w", single_word=True)]}, "single_word"),
    ],
)
def test_what_is_not_honoured_is_refused(tmp_path, changes, message):
    with pytest.raises(UnsupportedModel, match=message):
        Tokenizer.load(write(tmp_path, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"file": {"model": None}},
        {"file": {"normalizer": 3}},
        {"file": {"post_processor": template([("<s>", 10**6)])}},
        {"added": [added_token(10**12, "w")]},
        {"added": [added_token(-1, "w")]},
        {"added": [added_token(SIZE, 7)]},
        {"config": {"chat_template": 7}},
    ],
)
def test_damage_names_the_file(tmp_path, changes):
    with pytest.raises(FileFormat, match=r"tokenizer(_config)?\.json"):
        Tokenizer.load(write(tmp_path, **changes))


def test_a_folder_without_the_file(tmp_path):
    with pytest.raises(FileFormat, match=r"tokenizer\.json is missing"):
        Tokenizer.load(tmp_path)
