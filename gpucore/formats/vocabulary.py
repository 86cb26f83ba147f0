"""The vocabulary in a GGUF file's metadata: its tokens, what each is for, and how plain text becomes them."""

import abc
import enum
import re
import unicodedata
from collections.abc import Iterator, Mapping

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.formats.encoder import Encoder
from gpucore.formats.metadata import Section
from gpucore.formats.pretokenizers import PRE_TOKENIZERS

# Files rarely list these, so they are known by their text.
_TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|endoftext|>",
    "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
)  # fmt: skip
# After one of these, a code model goes on to padding, another file or another repository.
_FILE_ENDS = (
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>", "<|plamo:file_separator|>",
    "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>",
)  # fmt: skip
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# Older converters marked these as ordinary added words.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")
_BRIEF = 1000  # characters that take well under a millisecond to tokenise


class Kind(enum.IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # structure, such as the end of a turn; never made from plain text
    USER_DEFINED = 4  # a word added whole, which is found in any text
    UNUSED = 5
    BYTE = 6


class Finder:
    """Finds whole tokens in text, leftmost and then longest. One pattern for thousands would be slow to compile."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        lengths: dict[str, set[int]] = {}
        for token in ids:
            lengths.setdefault(token[:2], set()).add(len(token))
        self._lengths = {start: sorted(found | lengths.get(start[0], set()))[::-1] for start, found in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, sorted(lengths, key=len, reverse=True))) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the tokens in `text`, and the runs of text between them, in order."""
        done = at = 0
        while match := self._starts.search(text, at):
            start = match.start()
            at = start + 1
            for length in self._lengths[match[0]]:
                if (token := text[start : start + length]) in self.ids:
                    if done < start:
                        yield text[done:start]
                    yield self.ids[token]
                    done = at = start + len(token)
                    break
        if done < len(text):
            yield text[done:]

    def find(self, text: str) -> list[int]:
        return [part for part in self.split(text) if isinstance(part, int)]


class Vocabulary(abc.ABC):
    """What both kinds of tokenizer share. `of` picks the kind."""

    space_prefix = False  # whether each run of plain text is given a leading space

    _encoder: Encoder

    @staticmethod
    def of(keys: Section) -> "Vocabulary":
        """From the keys under "tokenizer."."""
        model = keys.get("ggml.model", str)
        if model not in _MODELS:
            raise UnsupportedModel(f"{keys.file.path}: {suggest('tokenizer model', model, _MODELS)}")
        return _MODELS[model](keys)

    def __init__(self, keys: Section, *, add_bos: bool, bos: int | None = None, eos: int | None = None) -> None:
        self.tokens: list[str] = keys.get("ggml.tokens", list).copy()
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.bos, self.eos = self.id_of(keys, "bos", bos), self.id_of(keys, "eos", eos)
        self.add_bos = keys.get("ggml.add_bos_token", bool, add_bos) and self.bos is not None
        self.add_eos = keys.get("ggml.add_eos_token", bool, False) and self.eos is not None
        self._composed = keys.get("ggml.normalizer.nfc", bool, False)
        for option in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "dna_auto_tags"):
            keys.expect(f"ggml.{option}", False)

        kinds = self._column(keys, "token_type", Kind.NORMAL).astype(np.int64)
        ends = self._ends(keys)
        added = np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()
        mislabelled = [index for index in added if _LOOKS_LIKE_CONTROL.fullmatch(self.tokens[index])]
        for index in (*ends, *mislabelled, self.bos):
            # A model with no use for a BOS may name any token as that, even a comma.
            if index is not None and re.fullmatch(r"<.+>|\[.+[\[\]]", self.tokens[index]):
                kinds[index] = Kind.CONTROL
        kinds[kinds == Kind.UNKNOWN] = Kind.CONTROL
        self.kinds: list[int] = kinds.tolist()
        self.control, self.added = (
            {self.tokens[index]: index for index in np.flatnonzero(kinds == kind).tolist() if self.tokens[index]}
            for kind in (Kind.CONTROL, Kind.USER_DEFINED)
        )
        ends |= {self.control.get("</s>"), self.control.get("<eos>")}  # plain HTML in some vocabularies
        self.ends = frozenset(index for index in ends if index is not None)

    def encode(self, text: str, first: bool) -> list[int]:
        """The ids of a run of plain text, which is `first` if no token comes before it."""
        text = unicodedata.normalize("NFC", text) if self._composed else text
        if len(text) <= _BRIEF:
            return self._encoder.encode(text)
        ids, _ = self._encoder.encode_packed([text])  # lets other threads run meanwhile
        return list(ids.tolist())

    @abc.abstractmethod
    def spell(self, token: str, kind: int) -> bytes:
        """The bytes of a token that `encode` can give."""

    def id_of(self, keys: Section, role: str, default: int | None = None) -> int | None:
        index = keys.get(f"ggml.{role}_token_id", int, None)
        index = default if index is None else index
        return index if index is not None and 0 <= index < len(self.tokens) else None  # writers use -1 for "none"

    def _ends(self, keys: Section) -> set[int | None]:
        ends = {self.eos, *(self.id_of(keys, role) for role in _END_ROLES), *map(self.ids.get, _TURN_ENDS + _FILE_ENDS)}
        listed = keys.get("ggml.eos_token_ids", np.ndarray, np.empty(0)).tolist()  # Ollama's
        ends |= {int(index) for index in listed if 0 <= index < len(self.tokens)}
        # Where a turn is several messages, and other tokens end it, <|end|> only ends one of those.
        if not (self.ids.keys() & {"<|call|>", "<|calls|>"} and self.ids.keys() & {"<|return|>", "<|flush|>"}):
            ends.add(self.ids.get("<|end|>"))
        return ends

    def _column(self, keys: Section, name: str, default: float) -> Array:
        column, count = keys.get(f"ggml.{name}", np.ndarray, np.full(len(self.tokens), default)), len(self.tokens)
        if len(column) != count:
            raise FileFormat(f"{keys.file.path} has {count} tokens, but {len(column)} entries in tokenizer.ggml.{name}")
        return np.asarray(np.nan_to_num(column))


# Byte-level tokens write each byte as a character: itself if that is visible, else one from U+0100 on.
_INVISIBLE_BYTES = (*range(33), *range(127, 161), 173)
_TO_BYTES = {256 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}


class _ByteLevel(Vocabulary):
    def __init__(self, keys: Section) -> None:
        name, path = keys.get("ggml.pre", str, None), keys.file.path
        if name is None:
            raise UnsupportedModel(f"{path} does not name its pre-tokenizer; convert the model again")
        if name not in PRE_TOKENIZERS:
            raise UnsupportedModel(f"{path}: {suggest('pre-tokenizer', name, PRE_TOKENIZERS)}")
        pre = PRE_TOKENIZERS[name]
        super().__init__(keys, add_bos=pre.add_bos)
        keys.expect("ggml.metaspace.prepend_scheme", "never")
        merges = [tuple(merge.split(" ")) for merge in keys.get("ggml.merges", list)]
        self._encoder = Encoder.from_merges(
            path, self.ids, merges, patterns=pre.patterns, byte_level=True, ignore_merges=pre.whole_words
        )

    def spell(self, token: str, kind: int) -> bytes:
        return token.translate(_TO_BYTES).encode("latin-1", "replace")


class _SentencePiece(Vocabulary):
    """Joins, again and again, the neighbours whose union scores highest. That is BPE with merges ranked by score."""

    _LONGEST = 256  # characters in a piece; trainers stop at 16 by default

    def __init__(self, keys: Section) -> None:
        super().__init__(keys, add_bos=True, bos=1, eos=2)
        path = keys.file.path
        keys.expect("ggml.metaspace.prepend_scheme", "always", "first", "never")
        self._scheme = keys.get("ggml.metaspace.prepend_scheme", str, None)
        self.space_prefix = keys.get("ggml.add_space_prefix", bool, True) and self._scheme != "never"
        ids, tokens, kinds = self.ids, self.tokens, self.kinds
        order = np.argsort(-self._column(keys, "scores", 0).astype(np.float64), kind="stable").tolist()
        pieces = [tokens[index] for index in order if kinds[index] == Kind.NORMAL]
        if max(map(len, pieces), default=0) > self._LONGEST:
            raise FileFormat(f"{path} has a token of more than {self._LONGEST} characters")
        known = set(tokens)  # quicker to probe than the dict
        merges = [
            (left, right)
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if (right := piece[cut:]) in known and (left := piece[:cut]) in known
        ]
        unknown = self.id_of(keys, "unknown", 0)
        self._encoder = Encoder.from_merges(
            path, ids, merges, byte_fallback=True, unk_token=None if unknown is None else tokens[unknown]
        )

    def encode(self, text: str, first: bool) -> list[int]:
        prefixed = self.space_prefix
        if self._scheme:  # as `tokenizers` has it, which never doubles a space
            prefixed &= (first or self._scheme == "always") and not text.startswith((" ", "▁"))
        return super().encode((" " * prefixed + text).replace(" ", "▁"), first)

    def spell(self, token: str, kind: int) -> bytes:
        if kind == Kind.BYTE and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()


_MODELS: dict[str, type[_ByteLevel | _SentencePiece]] = {"gpt2": _ByteLevel, "llama": _SentencePiece}
