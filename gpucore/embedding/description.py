"""What a model's JSON files say: its encoder, and the steps that sentence-transformers puts round it."""

from collections.abc import Mapping

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.embedding import inert, jobs
from gpucore.embedding.families import FAMILIES, Family
from gpucore.embedding.tokenizer_settings import TokenizerSettings, read_tokenizer_settings
from gpucore.formats.files import Folder, read_json
from gpucore.formats.settings import Settings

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
# Of sentence_bert_config.json, in the order that they are looked for.
_WRAPPER_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_ON_POOLED = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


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
    bare: bool  # whether it lacks a modules.json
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
    tokenizer: TokenizerSettings
    pooling: str
    pools_prompt: bool
    head: tuple[Dense | Normalize, ...]  # what follows pooling
    prompts: Mapping[str, str]
    default_prompt_name: str
    kept_dimensions: int | None

    @property
    def dimensions(self) -> int:
        """The width after the last step."""
        return [self.width, *(step.outputs for step in self.head if isinstance(step, Dense))][-1]


def describe(folder: Folder) -> Description:
    """Read a model's settings, and refuse any that is neither honoured nor inert.

    With no modules.json, a model is the encoder followed by mean pooling.
    """
    folder.find("config.json")  # a hub's cache can note that a file is absent only once it holds another
    bare = folder.find("modules.json") is None
    general = Settings.read(folder, "config_sentence_transformers.json", optional=True, rare=bare)
    jobs.refuse_model_type(folder, general.get("model_type", str, "SentenceTransformer"))
    if bare:
        general = Settings("")  # sentence-transformers reads it only beside a modules.json
    (_, within), *later = [("Transformer", "")] if bare else _modules(folder)
    wrapper = Settings("") if bare else _wrapper(folder, within)

    config = Settings.read(folder, within, "config.json")
    config = config.overruled_by(_arguments(wrapper, "config_args", "config_kwargs"))
    jobs.refuse_architecture(folder, config.get("architectures", list, []), bare)
    family = config.choose("model_type", FAMILIES)
    config = attrs.evolve(config, values={**config.values, **family.fixed})
    width, heads, layers = config.count(family.width), config.count(family.heads), config.count(family.layers)
    if width % heads:
        raise FileFormat(f"{config.origin} splits a width of {width} among {heads} heads, which is not even")
    config.only(hidden_size=width, num_attention_heads=heads, num_hidden_layers=layers)  # other names for the same
    _check_plain_encoder(folder, within, config)
    places, words = config.count("max_position_embeddings"), config.count("vocab_size")
    padding_id = config.get("pad_token_id", int, 1) if family.counts_from_padding else None
    room = places if padding_id is None else places - padding_id - 1
    if not 0 < room <= places:
        raise FileFormat(f"pad_token_id in {config.origin} leaves no positions for a text")

    tokenizer_class = config.get("tokenizer_class", str, family.tokenizer)
    arguments = _arguments(wrapper, "tokenizer_args", "processor_kwargs")
    tokenizer = read_tokenizer_settings(folder, within, wrapper, arguments, tokenizer_class, words, bare)
    pooling = Settings("") if bare else Settings.read(folder, later[0][1], "config.json")
    named = general.part("prompts")
    prompts = {name: named.get(name, str, "") for name in named.values}
    description = Description(
        folder=folder,
        within=within,
        bare=bare,
        family=family,
        width=width,
        inner_width=config.count(family.inner_width),
        layers=layers,
        heads=heads,
        activation=config.choose(family.activation, _ACTIVATIONS, "gelu"),
        epsilon=config.get("layer_norm_eps", float, 1e-12),
        words=words,
        places=places,
        padding_id=padding_id,
        max_tokens=min(tokenizer.limit or room, room),
        most_tokens=room,
        tokenizer=tokenizer,
        pooling=_pooling(pooling),
        pools_prompt=pooling.get("include_prompt", bool, True),
        head=tuple(_dense(folder, path) if kind == "Dense" else _normalize(folder, path) for kind, path in later[1:]),
        prompts=prompts,
        default_prompt_name=general.choose("default_prompt_name", {name: name for name in ("", *prompts)}, ""),
        kept_dimensions=general.count("truncate_dim") if general.take("truncate_dim") else None,
    )
    _arguments(wrapper, "model_args", "model_kwargs").refuse_unread(inert.LOADING)
    config.refuse_unread(inert.CONFIG, inert.LOADING, only=inert.COMPUTING)
    wrapper.refuse_unread(inert.WRAPPER)
    pooling.refuse_unread(inert.POOLING)
    general.refuse_unread(inert.GENERAL)
    return description


def _check_plain_encoder(folder: Folder, within: str, config: Settings) -> None:
    config.only(position_embedding_type="absolute", relative_attention_num_buckets=32, pruned_heads={})
    config.only(is_decoder=False, is_causal=False, is_encoder_decoder=False, add_cross_attention=False)
    config.only(auto_map={}, quantization_config={}, configuration_files=[], transformers_weights="model.safetensors")
    if (adapter := Settings.read(folder, within, "adapter_config.json", rare=True)).values:
        raise UnsupportedModel(f"{adapter.origin} describes a PEFT adapter; merge it into the model's weights first")


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """The kind and subfolder of each step."""
    if not isinstance(listed := read_json(path := folder.file("modules.json")), list):
        raise FileFormat(f"{path} must hold a list of modules")
    modules = [Settings.of(path, module) for module in listed]
    types = [module.get("type", str) for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else "" for name in types]
    jobs.refuse_modules(folder, types)
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise UnsupportedModel(
            f"{path} lists the modules {types}; gpucore runs sentence-transformers' Transformer, then its Pooling, "
            "then any of Dense and Normalize"
        )
    names = [str(name) for module in modules if (name := module.take("name")) is not None]
    if len(set(names)) < len(names):
        raise FileFormat(f"{path} gives two modules one name")
    steps = [(kind, module.get("path", str, "")) for kind, module in zip(kinds, modules, strict=True)]
    for module in modules:
        module.refuse_unread(inert.MODULE)
    return steps


def _wrapper(folder: Folder, within: str) -> Settings:
    files = (
        Settings.read(folder, within, f"sentence_{name}_config.json", optional=True, rare=name != "bert")
        for name in _WRAPPER_NAMES
    )
    wrapper = next((file for file in files if file.values), Settings(""))
    wrapper.only(transformer_task="feature-extraction", module_output_name="token_embeddings")
    wrapper.only(modality_config=_TEXT_ONLY, processing_kwargs={})
    return wrapper


def _arguments(wrapper: Settings, older: str, newer: str) -> Settings:
    """What the wrapper hands on to one of transformers' loaders. Of its two names, the older wins."""
    parts = wrapper.part(older), wrapper.part(newer)
    return parts[0] if older in wrapper.values else parts[1]


def _pooling(settings: Settings) -> str:
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key in settings.values if key.startswith(prefix) and settings.take(key)]
    modes = settings.take("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else modes
    return Settings(settings.origin, {"pooling": mode}).choose("pooling", _POOLINGS)


def _dense(folder: Folder, within: str) -> Dense:
    config = Settings.read(folder, within, "config.json")
    config.only(use_residual=False, **_ON_POOLED)
    activation = config.choose("activation_function", _DENSE_ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    inputs, outputs = config.count("in_features"), config.count("out_features")
    dense = Dense(within, inputs, outputs, config.get("bias", bool, True), activation)
    config.refuse_unread()
    return dense


def _normalize(folder: Folder, within: str) -> Normalize:
    if within:  # or the file would be the encoder's
        config = Settings.read(folder, within, "config.json", rare=True)
        config.only(**_ON_POOLED)
        config.refuse_unread()
    return Normalize()
