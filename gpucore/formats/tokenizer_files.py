"""The files of a Hugging Face tokenizer: the steps in tokenizer.json, and the tokens that other files add to it."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import attrs

from gpucore.core.errors import FileFormat
from gpucore.formats.files import Folder
from gpucore.formats.settings import Settings

Json: TypeAlias = dict[str, Any]  # tokenizer.json, or a part of it

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that new ones get their ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SEQUENCES = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}


def read_tokenizer_config(folder: Folder, within: str = "") -> Settings:
    config = Settings.read(folder, within, "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" in config.values:
        return config
    roles = Settings.read(folder, within, "special_tokens_map.json", rare=True)  # as older versions saved them
    return attrs.evolve(config, values={**config.values, **roles.values})


@attrs.frozen
class ConfiguredTokens:
    """The tokens that a tokenizer's settings name, each as an entry of added_tokens less its id."""

    special: Mapping[str, Json]  # by role; those without one are under their own text
    added: Mapping[int, Json]
    adds_to_file: bool  # or `added` overrules the list in tokenizer.json

    @classmethod
    def read(cls, folder: Folder, within: str, config: Settings) -> Self:
        special = _special_tokens(config)
        if "added_tokens_decoder" in config.values:
            return cls(special, _added_tokens(config), adds_to_file=False)
        return cls(special, _older_added_tokens(folder, within, special), adds_to_file=True)

    def merged(self, file: Json, *, rebuilt: bool = False) -> dict[int, Json]:
        """All that are found in a text before it is cut into words. A `rebuilt` tokenizer drops the file's own."""
        listed = {token["id"]: token for token in file.get("added_tokens") or ()}
        if self.adds_to_file:
            tokens = {**self.added, **listed}
        else:
            tokens = dict(self.added) if rebuilt else {**listed, **self.added}
        known = {token["content"] for token in tokens.values()}
        if missing := {token["content"]: token for token in self.special.values() if token["content"] not in known}:
            vocabulary = file["model"]["vocab"]
            ids = vocabulary if isinstance(vocabulary, dict) else {text: at for at, (text, _) in enumerate(vocabulary)}
            for text, token in missing.items():
                tokens[ids.get(text, max(len(vocabulary), max(tokens, default=-1) + 1))] = token
        return tokens


def steps_of(file: Json, stage: str) -> list[Json]:
    """The steps of a stage such as "normalizer", whether it has none, one or a sequence."""
    section = file.get(stage)
    if section is None:
        return []
    if _SEQUENCES[stage] not in section:
        return [section]
    return [step for part in section[_SEQUENCES[stage]] for step in steps_of({stage: part}, stage)]


def sequence_of(stage: str, steps: list[Json]) -> Json | None:
    return {"type": "Sequence", _SEQUENCES[stage]: steps} if steps else None


def template_of(file: Json) -> list[Json]:
    """The parts that a single text is put among."""
    return [part for step in steps_of(file, "post_processor") for part in step.get("single", ())]


def metaspace(prepend_scheme: str, *, split: bool = True) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}


def added_token(value: object, origin: str, special: bool = True) -> Json:
    """An entry of added_tokens, less its id, from a token's text or from some of its fields."""
    fields = Settings.of(origin, {"content": value} if isinstance(value, str) else value)
    special = special or fields.get("special", bool, False)
    usual = {"special": special, "normalized": not special}
    flags = {flag: fields.get(flag, bool, usual.get(flag, False)) for flag in _FLAGS}
    return {"content": fields.get("content", str), **flags}


def _special_tokens(config: Settings) -> dict[str, Json]:
    keys = [f"{role}_token" for role in ROLES] + [key for key in config.values if key.endswith("_token")]
    named = {
        key.removesuffix("_token"): config.take(key) for key in keys if isinstance(config.values.get(key), str | dict)
    }
    tokens = {role: added_token(value, config.origin) for role, value in named.items()}
    older, newer = config.take("additional_special_tokens"), config.take("extra_special_tokens")
    for extra in (older, newer) if isinstance(newer, dict) else (newer or older,):
        if not isinstance(extra, list | dict | None):
            raise FileFormat(f"the extra special tokens in {config.origin} must be a list, but are {extra!r}")
        for value in extra.values() if isinstance(extra, dict) else extra or ():
            token = added_token(value, config.origin)
            tokens[f"extra {token['content']}"] = token
    return tokens


def _added_tokens(config: Settings) -> dict[int, Json]:
    listed = config.part("added_tokens_decoder")
    if not all(map(str.isdecimal, listed.values)):
        raise FileFormat(f"{listed.origin} must have ids for keys")
    return {int(at): added_token(value, listed.origin, special=False) for at, value in listed.values.items()}


def _older_added_tokens(folder: Folder, within: str, special: Mapping[str, Json]) -> dict[int, Json]:
    listed = Settings.read(folder, within, "added_tokens.json", rare=True)
    texts = {token["content"] for token in special.values()}
    return {listed.get(text, int): added_token(text, listed.origin, special=text in texts) for text in listed.values}
