"""A decoder's vocabulary, from the tokenizer files of a Hugging Face folder."""

import re
from pathlib import Path

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, ShapeMismatch, UnsupportedModel
from gpucore.formats.encoder import Encoder, blaming
from gpucore.formats.files import Folder, map_file, read_json
from gpucore.formats.settings import Settings
from gpucore.formats.tokenizer_files import (
    ConfiguredTokens,
    Json,
    metaspace,
    read_tokenizer_config,
    sequence_of,
    steps_of,
)
from gpucore.formats.vocabulary import SPACE, ByteLevel, Conventions, Kind, SentencePiece, SpacePrefix, Vocabulary

_MOST_TOKENS = 1 << 22  # sixteen times Gemma's
# tokenizer_config.json also holds notes and options for padding or decoding. These words mark a key that cuts text.
_CUTTING = "(^|_)(lower|accents|normaliz[a-z]*|prefix_space|dummy|split|fix)(_|$)"
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_SPACES_IN = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SPACES_OUT = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
_FIRST_SPACE_OUT = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def read_folder_vocabulary(folder: Folder) -> Vocabulary:
    """It has an id for each row of the model's embeddings, where config.json gives their number."""
    model_config = Settings.read(folder, "config.json", optional=True)
    if (path := folder.find("tokenizer.json")) is None:
        raise FileFormat(f"tokenizer.json is missing from {folder}; `save_pretrained` in transformers writes one")
    config = read_tokenizer_config(folder)
    configured = ConfiguredTokens.read(folder, "", config)
    sources = [Settings.read(folder, "generation_config.json", rare=True), model_config]
    sources.append(model_config.part("text_config"))  # the decoder's own, in a model that also sees images
    templates = _templates(folder, config)

    file = read_json(path)
    with blaming(path):
        model = _model(path, file, config, model_config.get("model_type", str, "llama"))
        added = configured.merged(file)
        ids = file["model"]["vocab"] | {token["content"]: index for index, token in added.items()}
        stated = [source.count("vocab_size") for source in sources if source.take("vocab_size") is not None]
        size = stated[-1] if stated else max(ids.values()) + 1
        needed = configured.special.get("eos", {}).get("content", "") + "".join(templates.values())
        for text in [text for text, index in ids.items() if index >= size]:
            # Gemma 3's text models have an image's token beyond their embeddings.
            if ids.pop(text) not in added or text in needed:
                raise ShapeMismatch(f"{path} has the token {text!r}, beyond the model's {size} embeddings")
        added = {index: token for index, token in added.items() if index < size}
        named = {f"{role}_token": ids.get(token["content"]) for role, token in configured.special.items()}
        before, after = _around_text(path, file)
        tokens, kinds = _table(path, size, ids, added, isinstance(model, SentencePiece))

    kinds[[index for index in named.values() if index is not None]] = Kind.CONTROL
    listed_bos, listed_eos = (_listed_ids(sources, key, size) for key in ("bos_token_id", "eos_token_id"))
    if not all(0 <= index < size for index in before + after):
        raise FileFormat(f"the post_processor in {path} adds an id that is not in the vocabulary")
    says_nothing = not file.get("post_processor")  # otherwise it overrules the settings, as in transformers
    conventions = Conventions(
        bos=_first(*before, named.get("bos_token"), *listed_bos),
        eos=_first(*after, named.get("eos_token"), *listed_eos),
        add_bos=config.get("add_bos_token", bool, False) if says_nothing else bool(before),
        add_eos=config.get("add_eos_token", bool, False) if says_nothing else bool(after),
        ends=[named.get("eos_token"), *listed_eos],
        named={"unk_token": ids.get(file["model"].get("unk_token")), **named},
        template=templates.get("default"),
        tools_template=templates.get("tool_use"),
        strips_left=frozenset(index for index, token in added.items() if token.get("lstrip")),
        strips_right=frozenset(index for index, token in added.items() if token.get("rstrip")),
    )
    config.only(auto_map={}, fast_tokenizer_files=[], init_inputs=[])
    config.only(**{key: False for key in config.values if re.search(_CUTTING, key) and key != "add_prefix_space"})
    return Vocabulary(tokens, ids, kinds, model, conventions)


def _model(path: Path, file: Json, config: Settings, model_type: str) -> ByteLevel | SentencePiece:
    """The file's own steps for plain text. Whole tokens, and the space before a run of text, are the caller's job."""
    bpe = file["model"]
    if "merges" not in bpe or bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix"):
        raise UnsupportedModel(f"{path} is neither byte-level nor SentencePiece's BPE, which decoders in gpucore use")
    normalizers, splitters = steps_of(file, "normalizer"), steps_of(file, "pre_tokenizer")

    def encoder(normalizers: list[Json], splitters: list[Json]) -> Encoder:
        sections = {
            "model": bpe | {"dropout": None},  # which is for training
            "normalizer": sequence_of("normalizer", normalizers),
            "pre_tokenizer": sequence_of("pre_tokenizer", splitters),
            "decoder": file.get("decoder"),
        }
        return Encoder.from_sections(path, sections)

    for step in steps_of(file, "decoder"):
        plain = step["type"] in ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")
        if not plain and step not in (_SPACES_OUT, _FIRST_SPACE_OUT):
            raise UnsupportedModel(f"{path} has the decoder {step}, which gpucore does not run")
    if byte_level := next((step for step in splitters if step["type"] == "ByteLevel"), None):
        if any(step["type"] != "NFC" for step in normalizers):  # it would have to come before the search for tokens
            _refuse_normalized_words(path, file)
        config.only(add_prefix_space=byte_level.get("add_prefix_space", False))
        return ByteLevel(encoder(normalizers, splitters))

    spaces = next((step for step in splitters if step["type"] == "Metaspace"), {})
    if _SPACES_IN not in normalizers and spaces.get("replacement") != SPACE:
        raise UnsupportedModel(f"{path} has BPE with neither a ByteLevel step nor one that turns spaces into {SPACE}")
    if model_type == "llama" and config.get("tokenizer_class", str, "").startswith("LlamaTokenizer"):
        # This class keeps only the file's vocabulary.
        prefix = SpacePrefix.ALWAYS if config.get("legacy", bool, False) else SpacePrefix.FIRST
        prefixed = config.get("add_prefix_space", bool, True)
        return SentencePiece(encoder([], []), prefix if prefixed else SpacePrefix.NEVER)
    if _PREPEND in normalizers:
        _refuse_normalized_words(path, file)
        prefix = SpacePrefix.EVEN_TWICE
    elif spaces and spaces.get("add_prefix_space", True):
        prefix = SpacePrefix(spaces.get("prepend_scheme", "always"))
    else:
        prefix = SpacePrefix.NEVER
    config.only(add_prefix_space=prefix is not SpacePrefix.NEVER)
    if _SPACES_IN in normalizers:  # Gemma then splits at spaces, of which there are none left
        splitters = [step for step in splitters if step.get("pattern") != {"String": " "}]
    for step in normalizers + splitters:
        if step is not spaces and step not in (_PREPEND, _SPACES_IN) and step["type"] not in ("NFC", "Digits"):
            raise UnsupportedModel(f"{path} has the step {step}, which gpucore does not run with SentencePiece's BPE")
    splitters = [metaspace("never", split=step.get("split", True)) if step is spaces else step for step in splitters]
    return SentencePiece(encoder([], splitters), prefix, nfc={"type": "NFC"} in normalizers)


def _refuse_normalized_words(path: Path, file: Json) -> None:
    for token in file.get("added_tokens") or ():
        if token.get("normalized") and not token.get("special"):
            raise UnsupportedModel(f"{token['content']!r} is normalized in {path}, which gpucore does not run")


def _table(
    path: Path, size: int, ids: dict[str, int], added: dict[int, Json], sentencepiece: bool
) -> tuple[list[str], Array]:
    """The text and the kind of each id."""
    if size > _MOST_TOKENS or min(ids.values()) < 0:
        raise FileFormat(f"the model of {path} has ids that are not from 0 to {_MOST_TOKENS:,}")
    tokens, kinds = [""] * size, np.full(size, Kind.UNUSED)
    for text, index in ids.items():
        tokens[index] = text
    kinds[list(ids.values())] = Kind.NORMAL
    if sentencepiece:
        kinds[[ids[text] for byte in range(256) if (text := f"<0x{byte:02X}>") in ids]] = Kind.BYTE
    for index, token in added.items():
        if not isinstance(token["content"], str):
            raise FileFormat(f"the added token {index} in {path} is not text")
        if token.get("single_word"):
            raise UnsupportedModel(f"{token['content']!r} is single_word in {path}, which gpucore does not run")
        if token.get("special"):
            kinds[index] = Kind.CONTROL
        elif kinds[index] != Kind.BYTE:
            kinds[index] = Kind.USER_DEFINED
    return tokens, kinds


def _around_text(path: Path, file: Json) -> tuple[list[int], list[int]]:
    """The ids that go before and after a text: at most one of each."""
    before: list[int] = []
    after: list[int] = []
    side = before
    for step in steps_of(file, "post_processor"):
        if step["type"] not in ("ByteLevel", "TemplateProcessing"):
            raise UnsupportedModel(f"{path} has a {step['type']} step, which is an encoder's")
        for part in step.get("single", ()):
            if "Sequence" in part:
                side = after
            else:
                side += map(int, step["special_tokens"][part["SpecialToken"]["id"]]["ids"])
    if len(before) > 1 or len(after) > 1:
        raise UnsupportedModel(f"{path} puts several tokens before or after a text, and gpucore only a BOS and an EOS")
    return before, after


def _listed_ids(sources: list[Settings], key: str, size: int) -> list[int]:
    """From the first source that has `key`. A later one may only hold its class's default."""
    for source in sources:
        if (value := source.take(key)) is not None:
            listed = value if isinstance(value, list) else [value]
            if not all(type(index) is int for index in listed):
                raise FileFormat(f"{key} in {source.origin} must be an id or a list of them, but is {value!r}")
            return [index for index in listed if 0 <= index < size]
    return []


def _first(*ids: int | None) -> int | None:
    return next((index for index in ids if index is not None), None)


def _templates(folder: Folder, config: Settings) -> dict[str, str]:
    """By name. Files of their own overrule tokenizer_config.json."""
    # A cached model whose settings have a template loads without asking for these.
    if path := folder.find("chat_template.jinja", rare="chat_template" in config.values):
        paths = {"default": path, "tool_use": folder.find("additional_chat_templates/tool_use.jinja", rare=True)}
        return {name: _read_text(path) for name, path in paths.items() if path}
    if config.take("chat_template") is None:
        config = Settings.read(folder, "chat_template.json", rare=True)  # where processors of images kept it
    match config.take("chat_template"):
        case None:
            return {}
        case str(template):
            return {"default": template}
        case list(entries):
            listed = [Settings.of(f"chat_template in {config.origin}", entry) for entry in entries]
            return {entry.get("name", str): entry.get("template", str) for entry in listed}
    by_name = config.part("chat_template")
    return {name: by_name.get(name, str) for name in by_name.values}


def _read_text(path: Path) -> str:
    with blaming(path):
        return map_file(path)[:].decode("utf-8-sig")
