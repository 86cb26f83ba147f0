"""The tokenizer of a GGUF model: text and conversations to ids, and ids back to text."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from gpucore.core.errors import InvalidArgument, UnsupportedModel
from gpucore.core.sealed import Sealed
from gpucore.formats.chat import ChatTemplate, Message
from gpucore.formats.encoder import check_text
from gpucore.formats.files import PathLike
from gpucore.formats.gguf import GGUF
from gpucore.formats.metadata import Section
from gpucore.formats.streaming import StopFilter, TextStream
from gpucore.formats.vocabulary import Finder, Vocabulary

# The keys under "tokenizer." that may go unread. Any other that does is refused.
_HARMLESS = (
    "ggml.*_token_id",  # roles such as the mask's, which generation has no use for
    "ggml.add_*_token",  # and whether an encoder gets those
    "ggml.token_type_count",  # an encoder's segments
    "ggml.pre", "ggml.merges", "ggml.scores", "ggml.add_space_prefix",  # each is read by the kind that it applies to
    "ggml.clean_spaces",  # an option to tidy decoded text, which generated text never gets
    "ggml.added_tokens", "huggingface.json",  # the same vocabulary again
    "chat_templates", "chat_template.*",  # templates that are used only when asked for by name
)  # fmt: skip
_NAMED_TOKENS = {"unk_token": "unknown", "pad_token": "padding"}  # for templates, besides BOS and EOS


class Tokenizer(Sealed):
    """Byte-level BPE or SentencePiece, built from a GGUF file's own metadata. Safe across threads.

    Special tokens are those that give a prompt its structure, such as `<|im_end|>`. Words that were merely added
    to the vocabulary, such as Qwen3's `<think>`, are ordinary text, and always one id.
    """

    def __init__(self, file: GGUF) -> None:
        """Build from a file that is already open. This takes some tenths of a second for a large vocabulary."""
        keys = Section(file, "tokenizer.")
        self._vocabulary = vocabulary = Vocabulary.of(keys)
        self._control = control = Finder(vocabulary.control)
        self._added = Finder(vocabulary.added)
        self._path = file.path
        self._template = self._own_template = keys.get("chat_template", str, None)
        self._tools_template = keys.get("chat_template.tool_use", str, None)
        self.bos_id: int | None = vocabulary.bos
        self.eos_id: int | None = vocabulary.eos
        self.end_ids: frozenset[int] = vocabulary.ends  # EOS and the ends of a turn: generation stops at any

        named = {name: vocabulary.id_of(keys, role) for name, role in _NAMED_TOKENS.items()}
        named |= {"bos_token": self.bos_id, "eos_token": self.eos_id}
        constants = {name: "" if index is None else vocabulary.tokens[index] for name, index in named.items()}
        self._compiled = functools.lru_cache(2)(lambda source: ChatTemplate(source, control, constants))
        keys.refuse_unread(_HARMLESS)

    @classmethod
    def from_gguf(cls, source: PathLike) -> Self:
        """The tokenizer of a path or an "owner/repository:file" hub name."""
        return cls(GGUF.open(source))

    def __len__(self) -> int:
        """The number of ids."""
        return len(self._vocabulary.tokens)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that `encode_chat` renders: the file's own, until you assign another."""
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
        return self._with_ends(ids, eos=self._vocabulary.add_eos) if add_special else ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        limit: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation, `[{"role": "user", "content": "Hi"}, ...]`, in the model's chat template.

        Special tokens that the template writes are one id each; their text within a message stays text. If the
        model expects a BOS there is one, whether or not the template writes it. `limit` is as for `encode`.
        `variables`, such as `tools` or `enable_thinking`, go to the template.
        """

        def ids_of(text: str) -> list[int]:
            parts = self._control.split(text)
            return self._encode(part if isinstance(part, int) else prompt.reveal(part) for part in parts)

        source = self._template
        if variables.get("tools") is not None and source == self._own_template:
            source = self._tools_template or source
        if not source:
            raise UnsupportedModel(
                f"{self._path} has no chat template; generate from a plain prompt, or set the tokenizer's chat_template"
            )
        variables["add_generation_prompt"] = add_generation_prompt
        prompt = self._compiled(source).render(messages, variables)
        return self._with_ends(_unless_far_over(limit, prompt.text, ids_of), eos=False)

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
        it. `skip_special` leaves special tokens out, though a `stop` string can still name them. Check for `end_ids`
        yourself, before pushing.
        """
        return TextStream(self._vocabulary, after[-1] if len(after) else None, StopFilter(stop), skip_special)

    def _encode(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            for piece in [part] if isinstance(part, int) else self._added.split(part):
                ids += [piece] if isinstance(piece, int) else self._vocabulary.encode(piece, first=not ids)
        return ids

    def _with_ends(self, ids: list[int], *, eos: bool) -> list[int]:
        if self._vocabulary.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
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
