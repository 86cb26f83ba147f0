"""Text to ids on the `tokenizers` library. Everything that differs between its versions 0.2x and 1.x is here."""

import array
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import Error, FileFormat, InvalidArgument
from gpucore.formats.extras import require
from gpucore.formats.files import map_file


def check_text(text: object, what: str = "the text") -> str:
    """`text`, if it is a string that can be tokenised."""
    if not isinstance(text, str):
        raise InvalidArgument(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{what} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text


def between_ends(first: list[Any], last: list[Any], *, two_separators: bool) -> dict[str, Any]:
    """A post_processor that puts a text between two tokens, each given by its text and id."""
    if two_separators:  # as RoBERTa parts a pair
        return {"type": "RobertaProcessing", "cls": first, "sep": last, "trim_offsets": True, "add_prefix_space": False}
    return {"type": "BertProcessing", "cls": first, "sep": last}


class Encoder:
    """A tokenizer that never pads. Safe across threads."""

    def __init__(self, tokenizer: Any, post_processor: dict[str, Any] | None = None) -> None:
        self.post_processor = post_processor  # that section of tokenizer.json, where the sections were read
        self.is_unigram = type(tokenizer.model).__name__ == "Unigram"
        self._tokenizer = tokenizer.compile() if _is_1x() else tokenizer
        self._encode_batch = self._tokenizer.encode_batch if _is_1x() else self._tokenizer.encode_batch_fast

    @classmethod
    def from_file(
        cls, path: Path, max_length: int | None = None, edit: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    ) -> Self:
        """Load a tokenizer.json. Whatever it says, texts are cut to `max_length` ids, special ones included.

        `edit` is given the file's sections, and returns those to replace.
        """
        with blaming(path):
            text = map_file(path)[:].decode("utf-8-sig")
            if not edit:
                return cls._from_json(text, max_length, None)
            sections = json.loads(text)
            if (edited := sections | edit(sections)) != sections:
                text = json.dumps(edited)
            return cls._from_json(text, max_length, edited.get("post_processor"))

    @classmethod
    def from_sections(cls, path: Path, sections: Mapping[str, Any], max_length: int | None = None) -> Self:
        """From the sections of a tokenizer.json, which were made of `path`."""
        with blaming(path):
            return cls._from_json(
                json.dumps({"version": "1.0", **sections}), max_length, sections.get("post_processor")
            )

    @classmethod
    def _from_json(cls, text: str, max_length: int | None, post_processor: dict[str, Any] | None) -> Self:
        library = require("tokenizers")
        tokenizer = library.Tokenizer.from_str(text)
        if _is_1x():
            tokenizer.padding = None
            tokenizer.truncation = library.Truncation(max_length) if max_length else None
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if max_length:
                tokenizer.enable_truncation(max_length)
        return cls(tokenizer, post_processor)

    @classmethod
    def from_merges(
        cls,
        path: Path,
        ids: Mapping[str, int],
        merges: Sequence[tuple[str, ...]],
        *,
        patterns: Sequence[str] = (),
        byte_level: bool = False,
        ignore_merges: bool = False,
        unk_token: str | None = None,
    ) -> Self:
        """Byte-pair encoding of the words that `patterns` cut a text into, over bytes or else falling back on them."""
        options = {"ignore_merges": ignore_merges, "unk_token": unk_token, "byte_fallback": not byte_level}
        library = require("tokenizers")
        steps = [library.pre_tokenizers.Split(library.Regex(pattern), "isolated") for pattern in patterns]
        if byte_level and _is_1x():
            options["byte_level"] = True
        elif byte_level:
            steps.append(library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        with blaming(path):
            tokenizer = library.Tokenizer(library.models.BPE(ids, merges, **options))
            if steps:
                tokenizer.pre_tokenizer = library.pre_tokenizers.Sequence(steps)
            return cls(tokenizer)

    @property
    def vocabulary_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def vocabulary(self) -> list[str]:
        """Every token, in the order of their ids."""
        ids = self._tokenizer.get_vocab()
        return sorted(ids, key=ids.get)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with the special ones that the tokenizer puts around it."""
        return list(self._tokenizer.encode(check_text(text)).ids)

    def encode_packed(self, texts: Sequence[str]) -> tuple[Array, Array]:
        """The ids of all `texts` end to end, and how many each has; both int32.

        The library works on all cores and without the GIL, so call this in a thread to overlap it with other work.
        """
        try:
            "".join(texts).encode()  # checks them all at once; the library would take a nested list for a pair
        except (TypeError, UnicodeEncodeError):
            for index, text in enumerate(texts):
                check_text(text, f"text {index}")
        encodings = self._encode_batch(list(texts))
        ids = array.array("I")
        for encoding in encodings:
            ids.fromlist(encoding.ids)
        return np.frombuffer(ids, np.int32), np.fromiter(map(len, encodings), np.int32, len(encodings))


def _is_1x() -> bool:
    return hasattr(require("tokenizers").Tokenizer, "compile")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Take any failure within for a fault in the tokenizer's file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, Error):
        raise
    except BaseException as error:  # the library raises plain Exception, and its panics are not even that
        raise FileFormat(f"the tokenizer in {path} cannot be loaded: {error}") from error
