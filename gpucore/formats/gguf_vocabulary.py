"""A decoder's vocabulary, from the keys under "tokenizer." in a GGUF file."""

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import FileFormat, UnsupportedModel, suggest
from gpucore.formats.encoder import Encoder
from gpucore.formats.gguf import GGUF
from gpucore.formats.metadata import Section
from gpucore.formats.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from gpucore.formats.vocabulary import ByteLevel, Conventions, Kind, SentencePiece, SpacePrefix, Vocabulary

# The keys that may go unread. Any other that does is refused.
HARMLESS = (
    "ggml.*_token_id",  # roles such as the mask's, which nothing here has a use for
    "ggml.add_*_token",  # and whether a pair of texts gets those
    "ggml.token_type_count",  # an encoder's segments
    "ggml.pre", "ggml.merges", "ggml.scores", "ggml.add_space_prefix",  # each is read by the kind that it applies to
    "ggml.clean_spaces",  # an option to tidy decoded text, which generated text never gets
    "ggml.suppress_tokens",  # the model's head reads it
    "ggml.added_tokens", "huggingface.json",  # the same vocabulary again
    "chat_templates", "chat_template.*",  # templates that are used only when asked for by name
)  # fmt: skip
_READ = (
    "ggml.tokens", "ggml.token_type", "ggml.eos_token_ids", "ggml.normalizer.nfc", "ggml.metaspace.prepend_scheme",
    "chat_template",
)  # fmt: skip
_MODELS = "gemma4", "gpt2", "llama"
_END_ROLES = "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_LONGEST_PIECE = 256  # characters; SentencePiece's trainer stops at 16 by default


class TokenTable:
    """The tokens in a file's metadata, and the arrays that run beside them."""

    def __init__(self, file: GGUF) -> None:
        self.keys, self.path = Section(file, "tokenizer."), file.path
        self.model = self.keys.get("ggml.model", str)
        self.tokens: list[str] = self.keys.get("ggml.tokens", list).copy()
        self.kinds = self.column("token_type", Kind.NORMAL).astype(np.int64)

    def column(self, name: str, default: float) -> Array:
        count = len(self.tokens)
        column = self.keys.get(f"ggml.{name}", np.ndarray, np.full(count, default))
        if len(column) != count:
            raise FileFormat(f"{self.path} has {count} tokens, but {len(column)} entries in tokenizer.ggml.{name}")
        return np.asarray(np.nan_to_num(column))

    def id_of(self, role: str, default: int | None = None) -> int | None:
        index = self.keys.get(f"ggml.{role}_token_id", int, None)
        index = default if index is None else index
        return index if index is not None and 0 <= index < len(self.tokens) else None  # writers use -1 for "none"

    def merges(self) -> list[tuple[str, ...]]:
        return [tuple(merge.split(" ")) for merge in self.keys.get("ggml.merges", list)]

    def pre_tokenizer(self) -> PreTokenizer:
        return _pre_tokenizer(self.keys)

    def space_prefix(self) -> SpacePrefix:
        self.keys.expect("ggml.metaspace.prepend_scheme", "always", "first", "never")
        scheme = self.keys.get("ggml.metaspace.prepend_scheme", str, None)
        if not self.keys.get("ggml.add_space_prefix", bool, True):
            return SpacePrefix.NEVER
        return SpacePrefix(scheme) if scheme else SpacePrefix.EVEN_TWICE


def check_gguf_vocabulary(file: GGUF) -> None:
    """Refuse a kind of tokenizer, or a key, that is unknown. It reads no token, so it takes no time."""
    keys = Section(file, "tokenizer.")
    if (model := keys.get("ggml.model", str)) not in _MODELS:
        raise UnsupportedModel(f"{file.path}: {suggest('tokenizer model', model, _MODELS)}")
    if model == "gpt2":
        _pre_tokenizer(keys)
    for option in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "dna_auto_tags"):
        keys.expect(f"ggml.{option}", False)
    keys.refuse_unread(HARMLESS + _READ)


def read_gguf_vocabulary(file: GGUF) -> Vocabulary:
    check_gguf_vocabulary(file)
    table = TokenTable(file)
    keys, tokens = table.keys, table.tokens
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    nfc = keys.get("ggml.normalizer.nfc", bool, False)

    model: ByteLevel | SentencePiece
    if table.model == "gpt2":
        model = ByteLevel(_byte_level_encoder(table, ids), nfc)
        bos, eos, unknown = table.id_of("bos"), table.id_of("eos"), table.id_of("unknown")
        usually_adds_bos = table.pre_tokenizer().add_bos
    elif table.model == "llama":
        bos, eos, unknown = table.id_of("bos", 1), table.id_of("eos", 2), table.id_of("unknown", 0)
        model = SentencePiece(_sentencepiece_encoder(table, ids, unknown), table.space_prefix(), nfc)
        usually_adds_bos = True
    else:  # Gemma 4's has SentencePiece's tokens, but with a list of merges
        bos, eos, unknown = table.id_of("bos"), table.id_of("eos"), table.id_of("unknown")
        keys.expect("ggml.add_space_prefix", False)
        keys.expect("ggml.metaspace.prepend_scheme", "never")
        model = SentencePiece(Encoder.from_merges(table.path, ids, table.merges()), SpacePrefix.NEVER, nfc)
        usually_adds_bos = True

    listed = keys.get("ggml.eos_token_ids", np.ndarray, np.empty(0)).tolist()  # Ollama's
    conventions = Conventions(
        bos=bos,
        eos=eos,
        # Gemma 4's first files wrongly say that it takes no BOS.
        add_bos=keys.get("ggml.add_bos_token", bool, usually_adds_bos) or table.model == "gemma4",
        add_eos=keys.get("ggml.add_eos_token", bool, False),
        ends=[*map(table.id_of, _END_ROLES), *(int(index) for index in listed if 0 <= index < len(tokens))],
        named={"unk_token": unknown, "pad_token": table.id_of("padding")},
        template=keys.get("chat_template", str, None),
        tools_template=keys.get("chat_template.tool_use", str, None),
        strips_right=_stripping(table) if file.get("general.architecture", str, "") == "phi3" else frozenset(),
    )
    return Vocabulary(tokens, ids, table.kinds, model, conventions)


def _pre_tokenizer(keys: Section) -> PreTokenizer:
    if (name := keys.get("ggml.pre", str, None)) is None:
        raise UnsupportedModel(f"{keys.file.path} does not name its pre-tokenizer; convert the model again")
    if name not in PRE_TOKENIZERS:
        raise UnsupportedModel(f"{keys.file.path}: {suggest('pre-tokenizer', name, PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]


def _stripping(table: TokenTable) -> frozenset[int]:
    """The tokens of Phi-3's SentencePiece that swallow the white space after them. GGUF has no key for that."""
    whole = np.flatnonzero(np.isin(table.kinds, (Kind.CONTROL, Kind.USER_DEFINED))).tolist()
    stripping = (index for index in whole if table.tokens[index] not in ("<unk>", "<s>", "<|endoftext|>"))
    return frozenset(stripping if table.model == "llama" else ())


def _byte_level_encoder(table: TokenTable, ids: dict[str, int]) -> Encoder:
    pre = table.pre_tokenizer()
    table.keys.expect("ggml.metaspace.prepend_scheme", "never")
    return Encoder.from_merges(
        table.path, ids, table.merges(), patterns=pre.patterns, byte_level=True, ignore_merges=pre.whole_words
    )


def _sentencepiece_encoder(table: TokenTable, ids: dict[str, int], unknown: int | None) -> Encoder:
    unk_token = None if unknown is None else table.tokens[unknown]
    return Encoder.from_merges(table.path, ids, sentencepiece_merges(table), unk_token=unk_token)


def sentencepiece_merges(table: TokenTable) -> list[tuple[str, str]]:
    """SentencePiece keeps joining the neighbours whose union scores highest. That is BPE, ranked by score."""
    tokens = table.tokens
    order = np.argsort(-table.column("scores", 0).astype(np.float64), kind="stable")
    pieces = [tokens[index] for index in order[table.kinds[order] == Kind.NORMAL].tolist()]
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise FileFormat(f"{table.path} has a token of more than {_LONGEST_PIECE} characters")
    known = set(tokens)  # quicker to probe than the dict
    return [
        (left, right)
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (right := piece[cut:]) in known and (left := piece[:cut]) in known
    ]
