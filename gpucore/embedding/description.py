"""What a model's JSON files say: its encoder, and the steps that sentence-transformers puts round it."""

import posixpath
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.embedding.families import FAMILIES, Family
from gpucore.formats.files import Folder, read_json

T = TypeVar("T")

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    **{f"torch.nn.modules.activation.{name}": name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
_POOLINGS = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
_POOLING_FLAGS = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls"}  # as older files spell them
_PLAIN_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_OLDER_NAMES = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")  # of sentence_bert_config.json


@attrs.frozen
class Settings:
    """A JSON object whose values are checked as they are read."""

    origin: str
    values: Mapping[str, Any]

    @classmethod
    def of(cls, origin: object, values: Any) -> Self:
        if not isinstance(values, dict):
            raise FileFormat(f"{origin} holds {type(values).__name__} where an object belongs")
        return cls(str(origin), values)

    @classmethod
    def read(cls, folder: Folder, *parts: str, optional: bool = False) -> Self:
        name = posixpath.join(*parts)
        path = folder.find(name) if optional else folder.file(name)
        return cls.of(path or name, read_json(path) if path else {})

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise FileFormat(f"{key} in {self.origin} must be {kind.__name__}, but is {value!r}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise FileFormat(f"{key} in {self.origin} must be positive, but is {value}")
        return value

    def choose(self, key: str, known: Mapping[str, T], default: str | None = None) -> T:
        if (value := self.get(key, str, default)) not in known:
            raise UnsupportedModel(f"{self.origin} has {key} {value!r}; gpucore runs {', '.join(known)}")
        return known[value]

    def only(self, **usual: Any) -> None:
        """Refuse options that would change the result, unless they are unset or have their usual value."""
        for key, value in usual.items():
            if self.values.get(key) not in (None, value):
                raise UnsupportedModel(f"{self.origin} has {key} {self.values[key]!r}, which gpucore does not run")


@attrs.frozen
class Dense:
    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str | None


@attrs.frozen
class Normalize:
    pass


@attrs.frozen(kw_only=True)
class Description:
    folder: Folder
    within: str  # the subfolder of the encoder and its tokenizer
    family: Family
    width: int
    inner_width: int
    layers: int
    heads: int
    activation: str
    epsilon: float
    words: int
    places: int
    padding_id: int | None  # where set, positions count on from it, and that token keeps it as its position
    max_tokens: int
    most_tokens: int  # that the position table holds
    lower_case: bool
    tokenizer_changes: Mapping[str, Mapping[str, Any]]  # new settings for each type of step in tokenizer.json
    pooling: str
    pools_prompt: bool
    head: tuple[Dense | Normalize, ...]  # what follows pooling
    prompts: Mapping[str, str]
    default_prompt: str
    kept_dimensions: int | None

    @property
    def dimensions(self) -> int:
        """The width after the last step."""
        return [self.width, *(step.outputs for step in self.head if isinstance(step, Dense))][-1]


def describe(folder: Folder) -> Description:
    """Read and check a model's settings. With no modules.json, it is the encoder followed by mean pooling."""
    (_, within), *later = modules = _modules(folder)
    config = Settings.read(folder, within, "config.json")
    family = config.choose("model_type", FAMILIES)
    config.only(position_embedding_type="absolute", is_decoder=False, auto_map={}, quantization_config={})
    width, heads = config.count(family.width), config.count(family.heads)
    if width % heads:
        raise FileFormat(f"{config.origin} splits a width of {width} among {heads} heads, which is not even")

    wrapper = _wrapper(folder, within) if later else Settings("", {})
    wrapper.only(transformer_task="feature-extraction", module_output_name="token_embeddings", processing_kwargs={})
    tokenizer = Settings.read(folder, within, "tokenizer_config.json", optional=True)
    tokenizer.only(truncation_side="right", split_special_tokens=False)
    places = config.count("max_position_embeddings")
    padding_id = config.get("pad_token_id", int, 1) if family.counts_from_padding else None
    room = places if padding_id is None else places - padding_id - 1
    if not 0 < room <= places:
        raise FileFormat(f"pad_token_id in {config.origin} leaves no positions for a text")
    stated = tokenizer.values.get("model_max_length")  # may be 1e30, for "none"
    limit = wrapper.count("max_seq_length", stated if type(stated) is int else room)

    pooling = Settings.read(folder, later[0][1], "config.json") if later else Settings("", {})
    general = Settings.read(folder, "config_sentence_transformers.json", optional=True) if later else Settings("", {})
    general.only(model_type="SentenceTransformer")
    named = Settings.of(general.origin, general.get("prompts", dict, {}))
    prompts = {name: named.get(name, str, "") for name in named.values}
    return Description(
        folder=folder,
        within=within,
        family=family,
        width=width,
        inner_width=config.count(family.inner_width),
        layers=config.count(family.layers),
        heads=heads,
        activation=config.choose(family.activation, _ACTIVATIONS, "gelu"),
        epsilon=config.get("layer_norm_eps", float, 1e-12),
        words=config.count("vocab_size"),
        places=places,
        padding_id=padding_id,
        max_tokens=min(limit, room),
        most_tokens=room,
        lower_case=wrapper.get("do_lower_case", bool, False),
        tokenizer_changes=_tokenizer_changes(tokenizer),
        pooling=_pooling(pooling),
        pools_prompt=pooling.get("include_prompt", bool, True),
        head=tuple(_dense(folder, path) if kind == "Dense" else Normalize() for kind, path in modules[2:]),
        prompts=prompts,
        default_prompt=general.choose("default_prompt_name", {"": ""} | prompts, ""),
        kept_dimensions=general.count("truncate_dim") if general.values.get("truncate_dim") else None,
    )


def _tokenizer_changes(config: Settings) -> dict[str, dict[str, Any]]:
    """A family's own tokenizer class puts tokenizer_config.json before tokenizer.json."""
    if config.values.get("tokenizer_class") in _PLAIN_TOKENIZERS:
        return {}
    changes: dict[str, dict[str, Any]] = {}
    if stated := [key for key in _NORMALIZER_KEYS if config.values.get(key) is not None]:
        changes["BertNormalizer"] = {_NORMALIZER_KEYS[key]: config.get(key, bool) for key in stated}
    if (spaced := config.values.get("add_prefix_space")) is not None:
        changes["ByteLevel"] = {"add_prefix_space": spaced}
        changes["Metaspace"] = {"add_prefix_space": None, "prepend_scheme": "always" if spaced else "never"}
    return changes


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """The kind and subfolder of each step."""
    folder.find("config.json")  # a hub's cache can note that a file is absent only once it holds another
    if not (path := folder.find("modules.json")):
        return [("Transformer", "")]
    if not isinstance(listed := read_json(path), list):
        raise FileFormat(f"{path} must hold a list of modules")
    modules = [Settings.of(path, module) for module in listed]
    types = [module.get("type", str) for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else "" for name in types]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise UnsupportedModel(
            f"{path} lists the modules {types}; gpucore runs sentence-transformers' Transformer, then its Pooling, "
            "then any of Dense and Normalize"
        )
    return [(kind, module.get("path", str, "")) for kind, module in zip(kinds, modules, strict=True)]


def _wrapper(folder: Folder, within: str) -> Settings:
    files = (Settings.read(folder, within, f"sentence_{name}_config.json", optional=True) for name in _OLDER_NAMES)
    return next((file for file in files if file.values), Settings("", {}))


def _pooling(settings: Settings) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.values.items() if "pooling_mode_" in key and on]
    modes = settings.values.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else modes
    return Settings(settings.origin, {"pooling": mode}).choose("pooling", _POOLINGS)


def _dense(folder: Folder, within: str) -> Dense:
    config = Settings.read(folder, within, "config.json")
    config.only(use_residual=False, module_input_name="sentence_embedding", module_output_name="sentence_embedding")
    activation = config.choose("activation_function", _DENSE_ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    inputs, outputs = config.count("in_features"), config.count("out_features")
    return Dense(within, inputs, outputs, config.get("bias", bool, True), activation)
