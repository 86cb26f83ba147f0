"""A decoder's vocabulary, from whatever file: its tokens, what each is for, and how plain text becomes them."""

import enum
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Set

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.formats.encoder import Encoder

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
# Some files mark these as ordinary added words.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")
_BRACKETED = re.compile(r"<.+>|\[.+[\[\]]")
_BRIEF = 1000  # characters that take well under a millisecond to tokenise
# Byte-level tokens write each byte as a character: itself if that is visible, else one from U+0100 on.
_INVISIBLE_BYTES = (*range(33), *range(127, 161), 173)
_TO_BYTES = {256 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}

SPACE = "▁"  # as SentencePiece writes it


class Kind(enum.IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # structure, such as the end of a turn; never made from plain text
    USER_DEFINED = 4  # a word added whole, which is found in any text
    UNUSED = 5
    BYTE = 6


class SpacePrefix(enum.Enum):
    """Which runs of plain text, between whole tokens, are given a leading space."""

    NEVER = "never"
    FIRST = "first"  # the one that starts the text, unless it has a space
    ALWAYS = "always"  # each that has none
    EVEN_TWICE = "even twice"  # each, as SentencePiece itself does


@attrs.frozen
class ByteLevel:
    """BPE over the bytes of UTF-8."""

    encoder: Encoder
    nfc: bool = False
    prefix = SpacePrefix.NEVER

    def prepare(self, text: str, first: bool) -> str:
        return unicodedata.normalize("NFC", text) if self.nfc else text

    def spell(self, token: str, kind: int) -> bytes:
        return token.encode() if kind == Kind.USER_DEFINED else token.translate(_TO_BYTES).encode("latin-1", "replace")


@attrs.frozen
class SentencePiece:
    """BPE over characters, with a token for each byte of those that it lacks."""

    encoder: Encoder
    prefix: SpacePrefix
    nfc: bool = False

    def prepare(self, text: str, first: bool) -> str:
        text = (unicodedata.normalize("NFC", text) if self.nfc else text).replace(" ", SPACE)
        wants_one = self.prefix is SpacePrefix.ALWAYS or (self.prefix is SpacePrefix.FIRST and first)
        if self.prefix is SpacePrefix.EVEN_TWICE or (wants_one and not text.startswith(SPACE)):
            return SPACE + text
        return text

    def spell(self, token: str, kind: int) -> bytes:
        if kind == Kind.BYTE and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE, " ").encode()


@attrs.frozen(kw_only=True)
class Conventions:
    """How a model's prompts are put together."""

    bos: int | None
    eos: int | None
    add_bos: bool
    add_eos: bool
    ends: Iterable[int | None]  # that the files list, besides EOS
    named: Mapping[str, int | None]  # what templates call other tokens, such as "pad_token"
    template: str | None
    tools_template: str | None
    strips_left: frozenset[int] = frozenset()  # whole tokens that swallow the white space before them
    strips_right: frozenset[int] = frozenset()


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


class Vocabulary:
    """`tokens` and `kinds` have an entry for each id; `ids` is the inverse of `tokens`."""

    def __init__(
        self,
        tokens: list[str],
        ids: Mapping[str, int],
        kinds: Array,
        model: ByteLevel | SentencePiece,
        conventions: Conventions,
    ) -> None:
        self.tokens, self.model, self.conventions = tokens, model, conventions
        ends = {conventions.eos, *conventions.ends, *_known_ends(ids)}
        kinds = np.where(kinds == Kind.UNKNOWN, Kind.CONTROL, kinds)
        added = np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()
        mislabelled = [index for index in added if _LOOKS_LIKE_CONTROL.fullmatch(tokens[index])]
        for index in (*ends, *mislabelled, conventions.bos):
            # A model with no use for a BOS may name any token as that, even a comma.
            if index is not None and _BRACKETED.fullmatch(tokens[index]):
                kinds[index] = Kind.CONTROL
        self.kinds: list[int] = kinds.tolist()
        self.control = self._of_kind(kinds, Kind.CONTROL)
        self.added = self._of_kind(kinds, Kind.USER_DEFINED)
        ends |= {self.control.get("</s>"), self.control.get("<eos>")}  # plain HTML in some vocabularies
        self.ends = frozenset(index for index in ends if index is not None)
        self._control_ids = frozenset(self.control.values()) - {conventions.named.get("unk_token")}

    def encode(self, text: str, first: bool) -> list[int]:
        """The ids of a run of plain text, which is `first` if no token comes before it."""
        encoder, text = self.model.encoder, self.model.prepare(text, first)
        # A batch lets other threads run meanwhile.
        ids: list[int] = encoder.encode(text) if len(text) <= _BRIEF else encoder.encode_packed([text])[0].tolist()
        return self.without(self._control_ids, ids)

    def without(self, unwanted: Set[int], ids: list[int]) -> list[int]:
        """In some vocabularies, merges lead to a control token or a marker. Its characters take its place."""
        if not unwanted or unwanted.isdisjoint(ids):
            return ids
        return [part for index in ids for part in (self._as_text(index) if index in unwanted else [index])]

    def _as_text(self, index: int) -> list[int]:
        return [part for character in self.tokens[index] for part in self.model.encoder.encode(character)]

    def _of_kind(self, kinds: Array, kind: Kind) -> dict[str, int]:
        return {self.tokens[index]: index for index in np.flatnonzero(kinds == kind).tolist() if self.tokens[index]}


def _known_ends(ids: Mapping[str, int]) -> set[int | None]:
    ends = set(map(ids.get, _TURN_ENDS + _FILE_ENDS))
    # Where a turn is several messages, and other tokens end it, <|end|> only ends one of those.
    if not (ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}):
        ends.add(ids.get("<|end|>"))
    return ends
