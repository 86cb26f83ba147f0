"""The tokenizer of a GGUF model: text and conversations to ids, and ids back to text."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from gpucore.core.errors import InvalidArgument, UnsupportedModel
from gpucore.formats.chat import ChatTemplate, Message
from gpucore.formats.encoder import check_text
from gpucore.formats.files import PathLike
from gpucore.formats.gguf import GGUF
from gpucore.formats.streaming import StopFilter, TextStream
from gpucore.formats.vocabulary import Vocabulary


class Tokenizer:
    """Byte-level BPE or SentencePiece, built from a GGUF file's own metadata. Safe across threads.

    Special tokens are those that give a prompt its structure, such as `<|im_end|>`. Words that were merely added
    to the vocabulary, such as Qwen3's `<think>`, are ordinary text, and always one id.
    """

    def __init__(self, file: GGUF) -> None:
        """Build from a file that is already open. This takes some tenths of a second for a large vocabulary."""
        self._vocabulary = vocabulary = Vocabulary.of(file)
        self._control, self._added = _Finder(vocabulary.control), _Finder(vocabulary.added)
        self._path = file.path
        self.chat_template: str | None = file.get("tokenizer.chat_template", str, None)  # Jinja; may be replaced
        self.bos_id: int | None = vocabulary.bos
        self.eos_id: int | None = vocabulary.eos
        self.end_ids: frozenset[int] = vocabulary.ends  # EOS and the ends of a turn: generation stops at any
        self._compiled = functools.lru_cache(1)(functools.partial(_compile, vocabulary))

    @classmethod
    def from_gguf(cls, source: PathLike) -> Self:
        """The tokenizer of a path or an "owner/repository:file" hub name."""
        return cls(GGUF.open(source))

    def __len__(self) -> int:
        """The number of ids."""
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_special` adds the BOS and EOS that the model expects, unless they are there already. `parse_special`
        reads the text of a special token as that token; leave it off for text that you did not write.
        """
        check_text(text)
        ids = self._encode(self._control.split(text) if parse_special else [text])
        return self._with_ends(ids, eos=self._vocabulary.add_eos) if add_special else ids

    def encode_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation, `[{"role": "user", "content": "Hi"}, ...]`, in the model's chat template.

        Special tokens that the template writes are one id each; their text within a message stays text. If the
        model expects a BOS there is one, whether or not the template writes it. `variables`, such as `tools` or
        `enable_thinking`, go to the template.
        """
        if not self.chat_template:
            raise UnsupportedModel(
                f"{self._path} has no chat template; generate from a plain prompt, or set the tokenizer's chat_template"
            )
        variables["add_generation_prompt"] = add_generation_prompt
        prompt, reveal = self._compiled(self.chat_template).render(messages, variables)
        parts = (part if isinstance(part, int) else part.translate(reveal) for part in self._control.split(prompt))
        return self._with_ends(self._encode(parts), eos=False)

    def decode(self, ids: Iterable[int], *, after: Sequence[int] = (), skip_special: bool = False) -> str:
        """The text of `ids`; bytes that are not UTF-8 become U+FFFD. The options are those of `stream`."""
        if not isinstance(ids, Iterable):
            raise InvalidArgument(f"decode takes a list of token ids, not {ids!r}")
        stream = self.stream(after=after, skip_special=skip_special)
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(
        self, *, after: Sequence[int] = (), stop: str | Iterable[str] | None = None, skip_special: bool = False
    ) -> TextStream:
        """Decode id by id: `push(id)` gives the new text, and `finish()` what was held back at the end.

        The pieces join to what `decode` gives, cut before the first `stop` string; `stopped` then turns true. Pass
        the prompt's ids as `after`: SentencePiece drops the space that starts a text, but not one that continues
        it. `skip_special` leaves special tokens out. Check for `end_ids` yourself, before pushing.
        """
        return TextStream(self._vocabulary, after[-1] if len(after) else None, StopFilter(stop), skip_special)

    def _encode(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            for piece in [part] if isinstance(part, int) else self._added.split(part):
                ids += [piece] if isinstance(piece, int) else self._vocabulary.encode(piece)
        return ids

    def _with_ends(self, ids: list[int], *, eos: bool) -> list[int]:
        if self._vocabulary.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if eos and self.eos_id is not None and ids[-1:] != [self.eos_id]:
            ids.append(self.eos_id)
        return ids


def _compile(vocabulary: Vocabulary, source: str) -> ChatTemplate:
    roles = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    constants = {name: "" if index is None else vocabulary.tokens[index] for name, index in roles.items()}
    return ChatTemplate(source, vocabulary.control, constants)


class _Finder:
    """Finds whole tokens in text, leftmost and then longest. One pattern for thousands would be slow to compile."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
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
                if (token := text[start : start + length]) in self._ids:
                    if done < start:
                        yield text[done:start]
                    yield self._ids[token]
                    done = at = start + len(token)
                    break
        if done < len(text):
            yield text[done:]
