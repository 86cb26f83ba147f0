"""The vocabulary in a GGUF file's metadata: its tokens, what each is for, and how plain text becomes them."""

import abc
import enum
import re
import unicodedata

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.formats.encoder import Encoder
from gpucore.formats.gguf import GGUF

_KEY = "tokenizer.ggml."

# Files rarely list these, so they are known by their text.
_TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
)  # fmt: skip
# Older converters marked these as ordinary added words.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")


class Kind(enum.IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # structure, such as the end of a turn; never made from plain text
    USER_DEFINED = 4  # a word added whole, which is found in any text
    UNUSED = 5
    BYTE = 6


class Vocabulary(abc.ABC):
    """What both kinds of tokenizer share. `of` picks the kind."""

    space_prefix = False  # whether each run of plain text is given a leading space

    @staticmethod
    def of(file: GGUF) -> "Vocabulary":
        model = file.get(_KEY + "model", str)
        if model not in _MODELS:
            raise UnsupportedModel(f"{file.path}: {suggest('tokenizer model', model, _MODELS)}")
        return _MODELS[model](file)

    def __init__(self, file: GGUF, *, add_bos: bool, bos: int | None = None, eos: int | None = None) -> None:
        self.tokens: list[str] = file.get(_KEY + "tokens", list)
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.bos, self.eos = self._id(file, "bos", bos), self._id(file, "eos", eos)
        self.add_bos = file.get(_KEY + "add_bos_token", bool, add_bos) and self.bos is not None
        self.add_eos = file.get(_KEY + "add_eos_token", bool, False) and self.eos is not None

        kinds = self._column(file, "token_type", Kind.NORMAL).astype(np.int64)
        ends = {self.eos, self._id(file, "eot"), self._id(file, "eom"), *map(self.ids.get, _TURN_ENDS)}
        added = np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()
        mislabelled = [index for index in added if _LOOKS_LIKE_CONTROL.fullmatch(self.tokens[index])]
        for index in (*ends, *mislabelled, self.bos):
            # A model with no use for a BOS may name any token as that, even a comma.
            if index is not None and re.fullmatch(r"<.+>|\[.+\]", self.tokens[index]):
                kinds[index] = Kind.CONTROL
        kinds[kinds == Kind.UNKNOWN] = Kind.CONTROL
        self.kinds: list[int] = kinds.tolist()
        self.control, self.added = (
            {self.tokens[index]: index for index in np.flatnonzero(kinds == kind).tolist() if self.tokens[index]}
            for kind in (Kind.CONTROL, Kind.USER_DEFINED)
        )
        ends |= {self.control.get("</s>"), self.control.get("<eos>")}  # plain HTML in some vocabularies
        self.ends = frozenset(index for index in ends if index is not None)

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a run of plain text."""

    @abc.abstractmethod
    def spell(self, token: str, kind: int) -> bytes:
        """The bytes of a token that `encode` can give."""

    def _id(self, file: GGUF, role: str, default: int | None = None) -> int | None:
        index = file.get(f"{_KEY}{role}_token_id", int, None)
        index = default if index is None else index
        return index if index is not None and 0 <= index < len(self.tokens) else None  # writers use -1 for "none"

    def _column(self, file: GGUF, name: str, default: float) -> Array:
        column = file.get(_KEY + name, np.ndarray, np.full(len(self.tokens), default))
        if len(column) != len(self.tokens):
            raise FileFormat(f"{file.path} has {len(self.tokens)} tokens, but {len(column)} entries in {_KEY}{name}")
        return np.asarray(np.nan_to_num(column))


@attrs.frozen
class _PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn; merges stay within the words that result
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    add_bos: bool = False


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(numbers: str) -> str:
    return rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


_TEKKEN_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "llama-bpe llama3 llama-v3": _PreTokenizer((_words(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_words(r"\p{N}"),)),
        "smaug-bpe": _PreTokenizer((_words(r"\p{N}{1,3}"),)),  # what SmolLM3's files say
        "smollm": _PreTokenizer((r"\p{N}", _GPT2_WORDS)),
        "gpt-2": _PreTokenizer((_GPT2_WORDS,)),
        "tekken pixtral": _PreTokenizer((_TEKKEN_WORDS,), whole_words=True, add_bos=True),
    }.items()
    for name in names.split()
}

# Byte-level tokens write each byte as a character: itself if that is visible, else one from U+0100 on.
_INVISIBLE_BYTES = (*range(33), *range(127, 161), 173)
_TO_BYTES = {256 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}


class _ByteLevel(Vocabulary):
    def __init__(self, file: GGUF) -> None:
        name = file.get(_KEY + "pre", str, None)
        if name is None:
            raise UnsupportedModel(f"{file.path} does not name its pre-tokenizer; convert the model again")
        if name not in _PRE_TOKENIZERS:
            raise UnsupportedModel(f"{file.path}: {suggest('pre-tokenizer', name, _PRE_TOKENIZERS)}")
        pre = _PRE_TOKENIZERS[name]
        super().__init__(file, add_bos=pre.add_bos)
        self._composed = file.get(_KEY + "normalizer.nfc", bool, False)
        merges = [tuple(merge.split(" ")) for merge in file.get(_KEY + "merges", list)]
        self._encoder = Encoder.from_merges(
            file.path, self.ids, merges, patterns=pre.patterns, byte_level=True, ignore_merges=pre.whole_words
        )

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(unicodedata.normalize("NFC", text) if self._composed else text)

    def spell(self, token: str, kind: int) -> bytes:
        return token.translate(_TO_BYTES).encode("latin-1", "replace")


class _SentencePiece(Vocabulary):
    """Joins, again and again, the neighbours whose union scores highest. That is BPE with merges ranked by score."""

    _LONGEST = 256  # characters in a piece; trainers stop at 16 by default

    def __init__(self, file: GGUF) -> None:
        super().__init__(file, add_bos=True, bos=1, eos=2)
        self.space_prefix = file.get(_KEY + "add_space_prefix", bool, True)
        ids, tokens, kinds = self.ids, self.tokens, self.kinds
        order = np.argsort(-self._column(file, "scores", 0).astype(np.float64), kind="stable").tolist()
        pieces = [tokens[index] for index in order if kinds[index] == Kind.NORMAL]
        if max(map(len, pieces), default=0) > self._LONGEST:
            raise FileFormat(f"{file.path} has a token of more than {self._LONGEST} characters")
        known = set(tokens)  # quicker to probe than the dict
        merges = [
            (left, right)
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if (right := piece[cut:]) in known and (left := piece[:cut]) in known
        ]
        unknown = self._id(file, "unknown", 0)
        self._encoder = Encoder.from_merges(
            file.path, ids, merges, byte_fallback=True, unk_token=None if unknown is None else tokens[unknown]
        )

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode((" " * self.space_prefix + text).replace(" ", "▁"))

    def spell(self, token: str, kind: int) -> bytes:
        if kind == Kind.BYTE and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()


_MODELS: dict[str, type[_ByteLevel | _SentencePiece]] = {"gpt2": _ByteLevel, "llama": _SentencePiece}
