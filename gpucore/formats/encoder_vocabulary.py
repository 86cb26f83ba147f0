"""An encoder's tokenizer from a GGUF file, by rebuilding the tokenizer.json that it was converted from."""

import base64
import re

import numpy as np

from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.formats.encoder import Encoder, between_ends
from gpucore.formats.gguf import GGUF
from gpucore.formats.gguf_vocabulary import HARMLESS, TokenTable, sentencepiece_merges
from gpucore.formats.tokenizer_files import Json, added_token, metaspace, sequence_of
from gpucore.formats.vocabulary import SPACE, Kind, SpacePrefix

_WHOLE = Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED  # found in a text before it is cut into words
_FROM_DECODERS = "qwen3", "gemma-embedding"
_XLMR_START = ["<s>", "<pad>", "</s>", "<unk>"]


def encoder_from_gguf(file: GGUF, max_length: int | None = None) -> Encoder:
    """It puts the model's special tokens round each text, and cuts it to `max_length` ids, those included."""
    table = TokenTable(file)
    if table.model not in _MODELS:
        raise UnsupportedModel(f"{file.path}: {suggest('tokenizer model', table.model, _MODELS)}")
    sections = _MODELS[table.model](table)
    sections["added_tokens"] = [_added(table, index) for index in np.flatnonzero(np.isin(table.kinds, _WHOLE)).tolist()]
    if (architecture := file.get("general.architecture", str, "")) in _FROM_DECODERS:
        sections["post_processor"] = _decoders_ends(table)
    else:
        sections["post_processor"] = _ends(table, two_separators=architecture == "bert" and table.model != "bert")
    table.keys.refuse_unread([*HARMLESS, "chat_template"])
    return Encoder.from_sections(file.path, sections, max_length)


def _word_piece(table: TokenTable) -> Json:
    """BERT's. The converter marks the pieces that start a word, where the original marks those that continue one."""
    for index in np.flatnonzero(~np.isin(table.kinds, (Kind.UNKNOWN, Kind.CONTROL))).tolist():
        token = table.tokens[index]
        if token.startswith(SPACE) and token != SPACE:
            table.tokens[index] = token[1:]
        elif not re.fullmatch(r"\[.+\]", token):  # older converters left these alone
            table.tokens[index] = "##" + token
    words = (token for token, kind in zip(table.tokens, table.kinds.tolist(), strict=True) if kind == Kind.NORMAL)
    cased = any(word.isascii() and word.istitle() and word.isalpha() for word in words)  # which older files do not say
    lowercase = table.keys.get("ggml.normalizer.lowercase", bool, not cased)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": table.keys.get("ggml.normalizer.strip_accents", bool, lowercase),
        "lowercase": lowercase,
    }
    model = {
        "type": "WordPiece",
        "vocab": _ids(table),
        "unk_token": table.tokens[_needed(table, "unknown token", ["unknown"], ["[UNK]", "<unk>"])],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {"model": model, "normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}


def _unigram(table: TokenTable) -> Json:
    """XLM-R's, with the steps that transformers gives it."""
    if table.tokens[:4] == _XLMR_START and table.kinds[-1] == Kind.UNUSED and "<mask>" not in table.tokens:
        index = np.flatnonzero(table.kinds != Kind.UNUSED)[-1] + 1  # the converter loses it
        table.tokens[index], table.kinds[index] = "<mask>", Kind.CONTROL
    # transformers always drops them, and the converter may fill this key from an option about decoding.
    table.keys.get("ggml.remove_extra_whitespaces", bool, True)
    normalizers = []
    if (characters := table.keys.get("ggml.precompiled_charsmap", np.ndarray, None)) is not None:
        encoded = base64.b64encode(characters.tobytes()).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    spaces = metaspace("never" if table.space_prefix() is SpacePrefix.NEVER else "always")
    model = {
        "type": "Unigram",
        "vocab": list(zip(table.tokens, table.column("scores", 0).astype(float).tolist(), strict=True)),
        "unk_id": _needed(table, "unknown token", ["unknown"], ["<unk>"]),
        "byte_fallback": bool((table.kinds == Kind.BYTE).any()),
    }
    return {
        "model": model,
        "normalizer": sequence_of("normalizer", normalizers),
        "pre_tokenizer": sequence_of("pre_tokenizer", [{"type": "WhitespaceSplit"}, spaces]),
    }


def _byte_level(table: TokenTable) -> Json:
    """RoBERTa's, ModernBERT's and Qwen's."""
    pre = table.pre_tokenizer()
    table.keys.expect("ggml.add_space_prefix", False)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    merges = table.keys.get("ggml.merges", list)
    usually_nfc = table.keys.get("ggml.pre", str) in ("modern-bert", "qwen2")  # which older files do not say
    return {
        "model": {"type": "BPE", "vocab": _ids(table), "merges": merges, "ignore_merges": pre.whole_words},
        "normalizer": {"type": "NFC"} if table.keys.get("ggml.normalizer.nfc", bool, usually_nfc) else None,
        "pre_tokenizer": sequence_of("pre_tokenizer", [*splits, to_bytes]),
    }


def _sentencepiece(table: TokenTable) -> Json:
    """Gemma's."""
    if table.space_prefix() is not SpacePrefix.NEVER:
        raise UnsupportedModel(f"{table.path} has add_space_prefix, which gpucore does not run in an encoder's BPE")
    model = {
        "type": "BPE",
        "vocab": _ids(table),
        "merges": sentencepiece_merges(table),
        "unk_token": table.tokens[_needed(table, "unknown token", ["unknown"], ["<unk>"])],
        "byte_fallback": True,
    }
    return {"model": model, "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}}


_MODELS = {"bert": _word_piece, "t5": _unigram, "gpt2": _byte_level, "llama": _sentencepiece}


def _added(table: TokenTable, index: int) -> Json:
    text = table.tokens[index]
    token = added_token(text, str(table.path), special=bool(table.kinds[index] != Kind.USER_DEFINED))
    masks = text in ("<mask>", "[MASK]") and table.model != "llama"  # so it stands for a word and the space before it
    return token | {"id": index, "lstrip": masks}


def _decoders_ends(table: TokenTable) -> Json:
    """A model with a decoder's layers has whichever of BOS and EOS its file asks for."""
    parts: list[Json] = [{"Sequence": {"id": "A", "type_id": 0}}]
    special: Json = {}
    for role, at in ("bos", 0), ("eos", 2):
        if table.keys.get(f"ggml.add_{role}_token", bool, table.model == "llama" and role == "bos"):
            index = _needed(table, f"{role} token", [role], [])
            special[role] = {"id": role, "ids": [index], "tokens": [table.tokens[index]]}
            parts.insert(at, {"SpecialToken": {"id": role, "type_id": 0}})
    pair = [*parts, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": parts, "pair": pair, "special_tokens": special}


def _ends(table: TokenTable, two_separators: bool) -> Json:
    table.keys.expect("ggml.add_bos_token", True)
    if not table.keys.get("ggml.add_sep_token", bool, False):  # as some converters say it of BERT's SEP
        table.keys.expect("ggml.add_eos_token", True)
    first = _needed(table, "token to start a text", ["cls", "bos"], ["[CLS]", "<s>"])
    last = _needed(table, "token to end a text", ["seperator", "eos"], ["[SEP]", "</s>"])  # GGUF spells it so
    return between_ends([table.tokens[first], first], [table.tokens[last], last], two_separators=two_separators)


def _needed(table: TokenTable, what: str, roles: list[str], usual: list[str]) -> int:
    """The id of the first role that the file gives, or else of a token that usually has it."""
    for index in map(table.id_of, roles):
        if index is not None:
            return index
    for text in usual:
        if text in table.tokens:
            return table.tokens.index(text)
    raise FileFormat(f"{table.path} names no {what}")


def _ids(table: TokenTable) -> dict[str, int]:
    return {token: index for index, token in enumerate(table.tokens)}
