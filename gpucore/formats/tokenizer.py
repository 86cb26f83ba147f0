"""The tokenizer of a decoder: text and conversations to ids, and ids back to text."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from gpucore.core.errors import InvalidArgument, UnsupportedModel
from gpucore.core.sealed import Sealed
from gpucore.formats.chat import ChatTemplate
from gpucore.formats.encoder import check_text
from gpucore.formats.files import Folder, PathLike, names_folder
from gpucore.formats.folder_vocabulary import read_folder_vocabulary
from gpucore.formats.gguf import GGUF
from gpucore.formats.gguf_vocabulary import read_gguf_vocabulary
from gpucore.formats.messages import Message
from gpucore.formats.streaming import StopFilter, TextStream
from gpucore.formats.text_lists import list_items
from gpucore.formats.vocabulary import Finder


class Tokenizer(Sealed):
    """Byte-level BPE or SentencePiece, from a GGUF file or a Hugging Face folder. Safe across threads.

    Special tokens are those that give a prompt its structure, such as `<|im_end|>`. Words that were merely added
    to the vocabulary, such as Qwen3's `<think>`, are ordinary text, and one id each, except within a message.
    """

    def __init__(self, source: GGUF | Folder) -> None:
        """Build from a model that is already open. This takes some tenths of a second for a large vocabulary."""
        if isinstance(source, GGUF):
            vocabulary, self._origin = read_gguf_vocabulary(source), str(source.path)
        else:
            vocabulary, self._origin = read_folder_vocabulary(source), str(source)
        self.vocabulary = vocabulary
        self._conventions = conventions = vocabulary.conventions
        self._control = Finder(vocabulary.control)
        self._added = Finder(vocabulary.added)
        self._template = conventions.template
        self.bos_id: int | None = conventions.bos
        self.eos_id: int | None = conventions.eos
        self.end_ids: frozenset[int] = vocabulary.ends  # EOS and the ends of a turn: generation stops at any

        named = {**conventions.named, "bos_token": self.bos_id, "eos_token": self.eos_id}
        constants = {name: "" if index is None else vocabulary.tokens[index] for name, index in named.items()}
        self._compiled = functools.lru_cache(2)(lambda source: ChatTemplate(source, vocabulary, constants))

    @classmethod
    def load(cls, model: PathLike, *, revision: str | None = None) -> Self:
        """The tokenizer of whatever `LLM.load` takes, without the weights of a Hugging Face model."""
        return cls(Folder.of(model, revision) if names_folder(model) else GGUF.open(model, revision))

    @classmethod
    def from_gguf(cls, source: PathLike, *, revision: str | None = None) -> Self:
        """As `load`, for a GGUF file only."""
        return cls(GGUF.open(source, revision))

    def __len__(self) -> int:
        """The number of ids."""
        return len(self.vocabulary.tokens)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that `encode_chat` renders: the model's own, until you assign another."""
        return self._template

    @chat_template.setter
    def chat_template(self, source: str | None) -> None:
        self._template = None if source is None else check_text(source, "chat_template")

    def encode(
        self, text: str, add_special: bool = False, parse_special: bool = False, *, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`.

        `add_special` adds the BOS and EOS that the model expects, unless they are there already. `parse_special`
        reads the text of a special token as that token; leave it off for text that you did not write. `limit` is
        the context that the ids are for: a text far over it is refused from its start alone.
        """

        def ids_of(text: str) -> list[int]:
            return self._encode(self._control.split(text) if parse_special else [text])

        ids = _unless_far_over(limit, check_text(text), ids_of)
        return self._with_ends(ids, eos=self._conventions.add_eos) if add_special else ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        limit: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation, `[{"role": "user", "content": "Hi"}, ...]`, in the model's chat template.

        Special tokens and markers that the template writes are one id each; their text within a message stays text.
        If the model expects a BOS there is one, whether or not the template writes it. `continue_final_message` ends
        the prompt within the last message, an assistant's. `limit` is as for `encode`.
        `variables`, such as `tools` or `enable_thinking`, go to the template.
        """

        def ids_of(text: str) -> list[int]:
            parts = (part if isinstance(part, int) else prompt.reveal(part) for part in template.controls.split(text))
            return self._encode(parts, template)

        template = self.template(tools=variables.get("tools") is not None)
        variables["add_generation_prompt"] = add_generation_prompt
        if continue_final_message:
            variables["continue_final_message"] = True
        prompt = template.render(messages, variables)
        return self._with_ends(_unless_far_over(limit, prompt.text, ids_of), eos=False)

    def template(self, *, tools: bool = False) -> ChatTemplate:
        """The compiled chat template, or the one for `tools`. It knows how the model writes reasoning and calls."""
        source = self._template
        if tools and source == self._conventions.template:
            source = self._conventions.tools_template or source
        if not source:
            raise UnsupportedModel(
                f"{self._origin} has no chat template; generate from a plain prompt, or set tokenizer.chat_template"
            )
        return self._compiled(source)

    def decode(self, ids: Iterable[int], *, after: Sequence[int] = (), skip_special: bool = False) -> str:
        """The text of `ids`; bytes that are not UTF-8 become U+FFFD. The options are those of `stream`."""
        try:
            ids = list_items(ids)
        except InvalidArgument:
            raise InvalidArgument(f"decode takes a list of token ids, not {type(ids).__name__}") from None
        stream = self.stream(after=after, skip_special=skip_special)
        return "".join(map(stream.push, ids)) + stream.finish()

    def stream(
        self, *, after: Sequence[int] = (), stop: str | Iterable[str] | None = None, skip_special: bool = False
    ) -> TextStream:
        """Decode id by id: `push(id)` gives the new text, and `finish()` what was held back at the end.

        The pieces join to what `decode` gives, cut before the first `stop` string; `stopped` then turns true. Pass
        the prompt's ids as `after`: SentencePiece drops the space that starts a text, but not one that continues
        it. `skip_special` leaves special tokens out, though a `stop` string can still name them. Check for `end_ids`
        yourself, before pushing.
        """
        return TextStream(self.vocabulary, after[-1] if len(after) else None, StopFilter(stop), skip_special)

    def _encode(self, parts: Iterable[str | int], template: ChatTemplate | None = None) -> list[int]:
        """With a template, its markers stay text."""
        words, markers = (template.other_words, set(template.markers.values())) if template else (self._added, set())
        pieces = [piece for part in parts for piece in ([part] if isinstance(part, int) else words.split(part))]
        ids: list[int] = []
        for before, piece, after in zip([None, *pieces], pieces, [*pieces[1:], None], strict=False):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            text = piece.lstrip() if before in self._conventions.strips_right else piece
            text = text.rstrip() if after in self._conventions.strips_left else text
            if text:
                ids += self.vocabulary.without(markers, self.vocabulary.encode(text, first=not ids))
        return ids

    def _with_ends(self, ids: list[int], *, eos: bool) -> list[int]:
        if self._conventions.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if eos and self.eos_id is not None and ids[-1:] != [self.eos_id]:
            ids.append(self.eos_id)
        return ids


def _unless_far_over(limit: int | None, text: str, ids_of: Callable[[str], list[int]]) -> list[int]:
    """Tries ever longer starts of a long text, so that the cost follows `limit` however long the text is."""
    if limit is not None:
        plenty = limit + 256  # a cut can add tokens, but never so many
        length = 8 * plenty  # most text has 3 to 5 characters a token
        while length < len(text):
            if (count := len(ids_of(text[:length]))) > plenty:
                raise InvalidArgument(
                    f"the prompt has {count} tokens in the first {length:,} of its {len(text):,} characters, "
                    f"but the context holds {limit}; shorten it, or load the model with a larger context"
                )
            length *= 2
    return ids_of(text)
