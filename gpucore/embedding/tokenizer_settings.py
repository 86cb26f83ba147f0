"""What transformers and sentence-transformers make of tokenizer.json, given the settings round it.

A family's tokenizer class keeps only that file's vocabulary, and builds the other steps from tokenizer_config.json.
"""

import posixpath
from collections.abc import Mapping
from typing import Any

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.formats.encoder import between_ends
from gpucore.formats.files import Folder
from gpucore.formats.pretokenizers import PRE_TOKENIZERS
from gpucore.formats.settings import COMPUTING, LOADING, Settings
from gpucore.formats.tokenizer_files import (
    ROLES,
    ConfiguredTokens,
    Json,
    added_token,
    metaspace,
    read_tokenizer_config,
    sequence_of,
    steps_of,
    template_of,
)

# In tokenizer_config.json: padding, which is never done; decoding; offsets; and what only the slow tokenizers heeded.
_INERT = """
    padding(_side)? | pad_to_multiple_of | pad_token_type_id
    | max_length | stride | truncation(_strategy)? | clean_up_tokenization_spaces | errors | trim_offsets
    | do_basic_tokenize | never_split | sp_model_kwargs | keep_accents
"""
_SQUARE = {role: f"[{role.upper()}]" for role in ROLES[2:]}
_ANGLED = {role: f"<{role}>" for role in ROLES} | {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"}


@attrs.frozen
class _Class:
    model: str | None = None  # None takes the file as it is
    tokens: Mapping[str, str] = attrs.Factory(dict)  # by role, unless the settings say otherwise
    ends: tuple[str, str] = ("cls", "sep")
    two_separators: bool = False  # between the texts of a pair
    gives_types: bool = False
    steps: Json | None = None  # a decoder's class always has these, and keeps the file's post_processor


_QWEN_WORDS = {
    "type": "Split",
    "pattern": {"Regex": PRE_TOKENIZERS["qwen2"].patterns[0]},
    "behavior": "Isolated",
    "invert": False,
}
_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_QWEN = {"normalizer": {"type": "NFC"}, "pre_tokenizer": sequence_of("pre_tokenizer", [_QWEN_WORDS, _TO_BYTES])}
_GEMMA = {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}, "pre_tokenizer": None}

_CLASSES = {
    "Qwen2Tokenizer": _Class("BPE", dict.fromkeys(["unk", "eos", "pad"], "<|endoftext|>"), steps=_QWEN),
    "GemmaTokenizer": _Class("BPE", {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}, steps=_GEMMA),
    **dict.fromkeys(["PreTrainedTokenizer", "TokenizersBackend"], _Class()),
    **dict.fromkeys(["BertTokenizer", "ElectraTokenizer"], _Class("WordPiece", _SQUARE, gives_types=True)),
    "DistilBertTokenizer": _Class("WordPiece", _SQUARE),
    "MPNetTokenizer": _Class("WordPiece", _ANGLED | {"unk": "[UNK]"}, two_separators=True),
    "RobertaTokenizer": _Class("BPE", _ANGLED, two_separators=True),
    **dict.fromkeys(
        ["XLMRobertaTokenizer", "CamembertTokenizer"], _Class("Unigram", _ANGLED, ("bos", "eos"), two_separators=True)
    ),
}
_CLASSES |= {f"{name}Fast": kind for name, kind in _CLASSES.items()}


@attrs.frozen(kw_only=True)
class TokenizerSettings:
    origin: str
    kind: _Class
    limit: int | None
    insists: bool  # whether sentence-transformers sets the limit, which may then be past the trained context
    words: int  # that the model has embeddings for
    lower_case_first: bool  # sentence-transformers' own step
    bert_normalizer: Json
    prefix_space: bool
    states_side: bool  # whether the side to cut from is settled without tokenizer.json
    tokens: ConfiguredTokens
    gives_types: bool  # whether the model gets token types

    def limit_within(self, trained_context: int) -> int | None:
        return self.limit if self.insists else self.limit and min(self.limit, trained_context)

    def edit_for_pairs(self, file: Json) -> Json:
        """As `edit`, with a post_processor that is right for pairs of texts too."""
        return self.edit(file, pairs=True)

    def edit(self, file: Json, pairs: bool = False) -> Json:
        """The sections of tokenizer.json to replace."""
        if not self.states_side and (file.get("truncation") or {}).get("direction") == "Left":
            raise UnsupportedModel(f"the tokenizer of {self.origin} has truncation Left, which gpucore does not run")
        vocabulary = file["model"]["vocab"]
        model = "BPE" if "merges" in file["model"] else "Unigram" if isinstance(vocabulary, list) else "WordPiece"
        rebuilt = model == self.kind.model  # a class for another kind of vocabulary could make nothing of it
        special = {role: added_token(text, self.origin) for role, text in self.kind.tokens.items() if rebuilt}
        special |= self.tokens.special
        added = self._added_tokens(file, special, rebuilt)
        edits: Json = {"added_tokens": added}
        if rebuilt and self.kind.steps:
            edits |= self.kind.steps
        elif rebuilt:
            ids = {token["content"]: token["id"] for token in added}
            edits |= self._steps(file, {role: token["content"] for role, token in special.items()}, ids, pairs)
        elif any(part["type_id"] for step in template_of(file) for part in step.values()):
            raise UnsupportedModel(f"the tokenizer of {self.origin} has a type_id not 0, which gpucore does not run")
        steps = steps_of(file | edits, "normalizer")
        if self.lower_case_first and {"type": "Lowercase"} not in steps:
            edits["normalizer"] = sequence_of("normalizer", [{"type": "Lowercase"}, *steps])
        return edits

    def _added_tokens(self, file: Json, special: Mapping[str, Json], rebuilt: bool) -> list[Json]:
        tokens = attrs.evolve(self.tokens, special=special).merged(file, rebuilt=rebuilt)
        # Gemma's file lists an image's token, for which its text models have no embedding.
        listed = () if self.kind.steps else {token["id"] for token in file.get("added_tokens") or ()}
        # No text could use a token that the settings add beyond the model's embeddings.
        return [{**tokens[at], "id": at} for at in sorted(tokens) if at < self.words or at in listed]

    def _steps(self, file: Json, tokens: Mapping[str, str], ids: Mapping[str, int], pairs: bool) -> Json:
        for role in self.kind.ends:
            if tokens[role] not in ids:
                raise FileFormat(f"the {role}_token of {self.origin}, {tokens[role]}, is not in the vocabulary")
        first, last = ([tokens[role], ids[tokens[role]]] for role in self.kind.ends)
        steps: Json = {}
        if pairs or _ends(file) != [first, last]:  # a file that needs no change loads sooner
            steps["post_processor"] = between_ends(first, last, two_separators=self.kind.two_separators)
        if self.kind.model == "WordPiece":
            model = {"unk_token": tokens["unk"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
            steps["model"] = file["model"] | model
            steps["normalizer"], steps["pre_tokenizer"] = self.bert_normalizer, {"type": "BertPreTokenizer"}
        elif self.kind.model == "BPE":
            steps["model"], steps["normalizer"] = file["model"] | {"dropout": None}, None
            steps["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": self.prefix_space, "trim_offsets": True}
        else:
            compiled = (step for step in steps_of(file, "normalizer") if step["type"] == "Precompiled")
            spaces = metaspace("always" if self.prefix_space else "never")
            steps["normalizer"] = next(compiled, None)
            steps["pre_tokenizer"] = sequence_of("pre_tokenizer", [{"type": "WhitespaceSplit"}, spaces])
        return steps


def read_tokenizer_settings(
    folder: Folder, within: str, wrapper: Settings, arguments: Settings, usual_class: str, words: int, bare: bool
) -> TokenizerSettings:
    """`wrapper` is sentence_bert_config.json, and `arguments` what that passes to the tokenizer."""
    config = read_tokenizer_config(folder, within)
    kind = config.choose("tokenizer_class", _CLASSES, usual_class)
    # With a tokenizer.json, transformers heeds these only as arguments.
    arguments.only(add_bos_token=None, add_eos_token=None, tokenizer_class=None)
    config = config.overruled_by(arguments)
    config.only(truncation_side="right", split_special_tokens=False, fix_mistral_regex=False)
    if kind.steps:
        config.only(add_prefix_space=False)
    config.only(auto_map={}, fast_tokenizer_files=[], init_inputs=[])
    template = config.take("chat_template")  # sentence-transformers applies it where no modules.json says otherwise
    if bare and (template or folder.find(posixpath.join(within, "chat_template.jinja"), rare=True)):
        raise UnsupportedModel(f"{folder} has a chat_template, which gpucore does not run for embedding")

    settings = TokenizerSettings(
        origin=str(folder),
        kind=kind,
        limit=_limit(config, wrapper, arguments),
        insists=wrapper.take("max_seq_length") is not None or "model_max_length" in arguments.values,
        words=words,
        lower_case_first=wrapper.get("do_lower_case", bool, False),
        bert_normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", bool, True),
            "strip_accents": None if config.take("strip_accents") is None else config.get("strip_accents", bool),
            "lowercase": config.get("do_lower_case", bool, True),
        },
        prefix_space=config.get("add_prefix_space", bool, kind.model == "Unigram"),
        states_side=config.take("truncation_side") is not None,
        tokens=ConfiguredTokens.read(folder, within, config),
        gives_types="token_type_ids" in config.get("model_input_names", list, ["token_type_ids"] * kind.gives_types),
    )
    config.refuse_unread(_INERT, LOADING, only=COMPUTING)
    return settings


def _limit(config: Settings, wrapper: Settings, arguments: Settings) -> int | None:
    stated = config.take("model_max_length") or config.take("max_len")
    if wrapper.take("max_seq_length") is not None and "model_max_length" not in arguments.values:
        return wrapper.count("max_seq_length")
    if stated is not None and not (isinstance(stated, int | float) and stated >= 1):
        raise FileFormat(f"model_max_length in {config.origin} must be a positive number, but is {stated!r}")
    return None if stated is None else int(min(stated, 1 << 31))  # may be 1e30, for "none"


def _ends(file: Json) -> list[Any]:
    """The text and id of the two tokens that a text is put between, if that is all that is done to it."""
    processor = file.get("post_processor") or {}
    match template_of(file):
        case [
            {"SpecialToken": {"id": first, "type_id": 0}},
            {"Sequence": {"type_id": 0}},
            {"SpecialToken": {"id": last, "type_id": 0}},
        ] if "special_tokens" in processor:
            return [[text, *processor["special_tokens"][text]["ids"]] for text in (first, last)]
    return [processor.get("cls"), processor.get("sep")]
