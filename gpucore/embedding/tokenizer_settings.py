"""What transformers and sentence-transformers make of tokenizer.json, given the settings round it.

A family's tokenizer class keeps only that file's vocabulary, and builds the other steps from tokenizer_config.json.
"""

import posixpath
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.embedding import inert
from gpucore.formats.files import Folder
from gpucore.formats.settings import Settings

Section: TypeAlias = dict[str, Any]  # of tokenizer.json

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that new ones get their ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SQUARE = {role: f"[{role.upper()}]" for role in _ROLES[2:]}
_ANGLED = {role: f"<{role}>" for role in _ROLES} | {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"}


@attrs.frozen
class _Class:
    model: str | None = None  # None takes the file as it is
    tokens: Mapping[str, str] = attrs.Factory(dict)  # by role, unless the settings say otherwise
    ends: tuple[str, str] = ("cls", "sep")


_CLASSES = {
    **dict.fromkeys(["PreTrainedTokenizer", "TokenizersBackend"], _Class()),
    **dict.fromkeys(["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"], _Class("WordPiece", _SQUARE)),
    "MPNetTokenizer": _Class("WordPiece", _ANGLED | {"unk": "[UNK]"}),
    "RobertaTokenizer": _Class("BPE", _ANGLED),
    **dict.fromkeys(["XLMRobertaTokenizer", "CamembertTokenizer"], _Class("Unigram", _ANGLED, ("bos", "eos"))),
}
_CLASSES |= {f"{name}Fast": kind for name, kind in _CLASSES.items()}


@attrs.frozen(kw_only=True)
class TokenizerSettings:
    origin: str
    kind: _Class
    limit: int | None
    words: int  # that the model has embeddings for
    lower_case_first: bool  # sentence-transformers' own step
    bert_normalizer: Section
    prefix_space: bool
    states_side: bool  # whether the side to cut from is settled without tokenizer.json
    added: Mapping[int, Section]
    adds_to_file: bool  # or `added` takes the place of the file's list
    special: Mapping[str, Section]  # by role; those without one are under their own text

    def edit(self, file: Section) -> Section:
        """The sections of tokenizer.json to replace."""
        if not self.states_side and (file.get("truncation") or {}).get("direction") == "Left":
            raise UnsupportedModel(f"the tokenizer of {self.origin} has truncation Left, which gpucore does not run")
        vocabulary = file["model"]["vocab"]
        model = "BPE" if "merges" in file["model"] else "Unigram" if isinstance(vocabulary, list) else "WordPiece"
        rebuilt = model == self.kind.model  # a class for another kind of vocabulary could make nothing of it
        special = {role: _token(text, self.origin) for role, text in self.kind.tokens.items() if rebuilt}
        special |= self.special
        added = self._added_tokens(file, special, rebuilt)
        edits: Section = {"added_tokens": added}
        if rebuilt:
            ids = {token["content"]: token["id"] for token in added}
            edits |= self._steps(file, {role: token["content"] for role, token in special.items()}, ids)
        elif any(part["type_id"] for step in _template(file) for part in step.values()):
            raise UnsupportedModel(f"the tokenizer of {self.origin} has a type_id not 0, which gpucore does not run")
        steps = _normalizers(edits.get("normalizer", file.get("normalizer")))
        if self.lower_case_first and {"type": "Lowercase"} not in steps:
            edits["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
        return edits

    def _added_tokens(self, file: Section, special: Mapping[str, Section], rebuilt: bool) -> list[Section]:
        """The tokens that are found in a text before it is cut into words."""
        listed = {token["id"]: token for token in file.get("added_tokens") or ()}
        if self.adds_to_file:
            tokens = {**self.added, **listed}
        else:
            tokens = dict(self.added) if rebuilt else {**listed, **self.added}
        known = {token["content"] for token in tokens.values()}
        if missing := {token["content"]: token for token in special.values() if token["content"] not in known}:
            vocabulary = file["model"]["vocab"]
            ids = vocabulary if isinstance(vocabulary, dict) else {text: at for at, (text, _) in enumerate(vocabulary)}
            for text, token in missing.items():
                tokens[ids.get(text, max(len(vocabulary), max(tokens, default=-1) + 1))] = token
        # No text could use a token that the settings add beyond the model's embeddings.
        return [{**tokens[at], "id": at} for at in sorted(tokens) if at < self.words or at in listed]

    def _steps(self, file: Section, tokens: Mapping[str, str], ids: Mapping[str, int]) -> Section:
        for role in self.kind.ends:
            if tokens[role] not in ids:
                raise FileFormat(f"the {role}_token of {self.origin}, {tokens[role]}, is not in the vocabulary")
        first, last = ([tokens[role], ids[tokens[role]]] for role in self.kind.ends)
        steps: Section = {}
        if _ends(file) != [first, last]:  # a file that needs no change loads sooner
            steps["post_processor"] = {"type": "BertProcessing", "cls": first, "sep": last}
        if self.kind.model == "WordPiece":
            model = {"unk_token": tokens["unk"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
            steps["model"] = file["model"] | model
            steps["normalizer"], steps["pre_tokenizer"] = self.bert_normalizer, {"type": "BertPreTokenizer"}
        elif self.kind.model == "BPE":
            steps["model"], steps["normalizer"] = file["model"] | {"dropout": None}, None
            steps["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": self.prefix_space, "trim_offsets": True}
        else:
            compiled = (step for step in _normalizers(file.get("normalizer")) if step["type"] == "Precompiled")
            scheme = "always" if self.prefix_space else "never"
            spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}
            steps["normalizer"] = next(compiled, None)
            steps["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
        return steps


def read_tokenizer_settings(
    folder: Folder, within: str, wrapper: Settings, arguments: Settings, usual_class: str, words: int, bare: bool
) -> TokenizerSettings:
    """`wrapper` is sentence_bert_config.json, and `arguments` what that passes to the tokenizer."""
    config = Settings.read(folder, within, "tokenizer_config.json", optional=True)
    kind = config.choose("tokenizer_class", _CLASSES, usual_class)
    adds_to_file = "added_tokens_decoder" not in config.values
    if adds_to_file:  # as older versions saved them
        roles = Settings.read(folder, within, "special_tokens_map.json", rare=True)
        config = attrs.evolve(config, values={**config.values, **roles.values})
    # With a tokenizer.json, transformers heeds these only as arguments.
    arguments.only(add_bos_token=None, add_eos_token=None, tokenizer_class=None)
    config = config.overruled_by(arguments)
    config.only(truncation_side="right", split_special_tokens=False, fix_mistral_regex=False)
    config.only(auto_map={}, fast_tokenizer_files=[], init_inputs=[])
    template = config.take("chat_template")  # sentence-transformers applies it where no modules.json says otherwise
    if bare and (template or folder.find(posixpath.join(within, "chat_template.jinja"), rare=True)):
        raise UnsupportedModel(f"{folder} has a chat_template, which gpucore does not run for embedding")

    special = _special_tokens(config)
    settings = TokenizerSettings(
        origin=str(folder),
        kind=kind,
        limit=_limit(config, wrapper, arguments),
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
        added=_older_added_tokens(folder, within, special) if adds_to_file else _added_tokens(config),
        adds_to_file=adds_to_file,
        special=special,
    )
    config.refuse_unread(inert.TOKENIZER, inert.LOADING, only=inert.COMPUTING)
    return settings


def _limit(config: Settings, wrapper: Settings, arguments: Settings) -> int | None:
    stated = config.take("model_max_length") or config.take("max_len")
    if wrapper.take("max_seq_length") is not None and "model_max_length" not in arguments.values:
        return wrapper.count("max_seq_length")
    if stated is not None and not (isinstance(stated, int | float) and stated >= 1):
        raise FileFormat(f"model_max_length in {config.origin} must be a positive number, but is {stated!r}")
    return None if stated is None else int(min(stated, 1 << 31))  # may be 1e30, for "none"


def _special_tokens(config: Settings) -> dict[str, Section]:
    keys = [f"{role}_token" for role in _ROLES] + [key for key in config.values if key.endswith("_token")]
    named = {
        key.removesuffix("_token"): config.take(key) for key in keys if isinstance(config.values.get(key), str | dict)
    }
    tokens = {role: _token(value, config.origin) for role, value in named.items()}
    older, newer = config.take("additional_special_tokens"), config.take("extra_special_tokens")
    for extra in (older, newer) if isinstance(newer, dict) else (newer or older,):
        if not isinstance(extra, list | dict | None):
            raise FileFormat(f"the extra special tokens in {config.origin} must be a list, but are {extra!r}")
        for value in extra.values() if isinstance(extra, dict) else extra or ():
            token = _token(value, config.origin)
            tokens[f"extra {token['content']}"] = token
    return tokens


def _added_tokens(config: Settings) -> dict[int, Section]:
    listed = config.part("added_tokens_decoder")
    if not all(map(str.isdecimal, listed.values)):
        raise FileFormat(f"{listed.origin} must have ids for keys")
    return {int(at): _token(value, listed.origin, special=False) for at, value in listed.values.items()}


def _older_added_tokens(folder: Folder, within: str, special: Mapping[str, Section]) -> dict[int, Section]:
    listed = Settings.read(folder, within, "added_tokens.json", rare=True)
    texts = {token["content"] for token in special.values()}
    return {listed.get(text, int): _token(text, listed.origin, special=text in texts) for text in listed.values}


def _token(value: object, origin: str, special: bool = True) -> Section:
    """An entry of added_tokens, less its id, from a token's text or from some of its fields."""
    fields = Settings.of(origin, {"content": value} if isinstance(value, str) else value)
    special = special or fields.get("special", bool, False)
    usual = {"special": special, "normalized": not special}
    flags = {flag: fields.get(flag, bool, usual.get(flag, False)) for flag in _FLAGS}
    return {"content": fields.get("content", str), **flags}


def _normalizers(section: Section | None) -> list[Section]:
    return [] if section is None else section.get("normalizers", [section])


def _template(file: Section) -> list[Section]:
    """The parts that a single text is put among."""
    processor = file.get("post_processor") or {}
    return [part for step in processor.get("processors", [processor]) for part in step.get("single", ())]


def _ends(file: Section) -> list[Any]:
    """The text and id of the two tokens that a text is put between, if that is all that is done to it."""
    processor = file.get("post_processor") or {}
    match _template(file):
        case [
            {"SpecialToken": {"id": first, "type_id": 0}},
            {"Sequence": {"type_id": 0}},
            {"SpecialToken": {"id": last, "type_id": 0}},
        ] if "special_tokens" in processor:
            return [[text, *processor["special_tokens"][text]["ids"]] for text in (first, last)]
    return [processor.get("cls"), processor.get("sep")]
