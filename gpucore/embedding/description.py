"""What a model's settings say: its encoder, and the steps that sentence-transformers puts round it."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore.core.errors import FileFormat, ShapeMismatch, UnsupportedModel
from gpucore.core.locking import postponing_forks
from gpucore.embedding import jobs
from gpucore.embedding.tokenizer_settings import read_tokenizer_settings
from gpucore.formats.encoder import Encoder
from gpucore.formats.files import Folder, read_json
from gpucore.formats.gguf import GGUF
from gpucore.formats.settings import LOADING, Settings
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import SummedEmbedding
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.parameters import Computed, Matrix, Stored, vector
from gpucore.ops import Norm, Projection

_DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    **{f"torch.nn.modules.activation.{name}": name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
_POOLINGS = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
_GGUF_POOLINGS = {0: "mean", 1: "mean", 2: "first", 3: "last"}  # 0 is none, as in a bare encoder
_POOLING_FLAGS = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls"}  # as older files spell them
# Of sentence_bert_config.json, in the order that they are looked for.
_WRAPPER_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_ON_POOLED = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


class Step(NamedTuple):
    """A module that follows pooling."""

    declared: Projection | Norm  # a Dense module, or Normalize
    outputs: int
    folder: str = ""  # that holds a Dense module's weights


@attrs.frozen(kw_only=True)
class Description:
    origin: str
    checkpoint: Checkpoint
    bare: bool  # whether it lacks a modules.json
    stated_limit: int | None  # of tokens in a text
    open_encoder: Callable[[int], Encoder]  # gives the tokenizer, which cuts texts to so many tokens
    pooling: str
    head: tuple[Step, ...]
    pools_prompt: bool = True
    prompts: Mapping[str, str] = attrs.Factory(dict)
    default_prompt_name: str = ""
    kept_dimensions: int | None = None

    @property
    def architecture(self) -> Architecture:
        return self.checkpoint.model.architecture

    @property
    def padding_id(self) -> int | None:
        """Where set, positions count on from it."""
        embedding = self.checkpoint.model.embedding
        return embedding.padding_id if isinstance(embedding, SummedEmbedding) else None

    @property
    def most_tokens(self) -> int:
        """That there are positions for."""
        return self.architecture.trained_context - (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def max_tokens(self) -> int:
        return min(self.stated_limit or self.most_tokens, self.most_tokens)

    @property
    def dimensions(self) -> int:
        """The width after the last step."""
        return self.head[-1].outputs if self.head else self.architecture.width


def describe(source: GGUF | Folder) -> Description:
    """Read a model's settings, and refuse any that is neither honoured nor inert."""
    return _describe_gguf(source) if isinstance(source, GGUF) else _describe_folder(source)


def _describe_gguf(file: GGUF) -> Description:
    """The format has no key for normalising. llama.cpp does it, so a file's users expect that."""
    with postponing_forks():
        from gpucore.formats.encoder_vocabulary import encoder_from_gguf  # folders load sooner without it

    checkpoint = Checkpoint.of(file, causal=False)
    key = f"{checkpoint.model.architecture.name}.pooling_type"
    if (pooling := file.get(key, int, 0)) not in _GGUF_POOLINGS:
        raise UnsupportedModel(f"{key} is {pooling} in {file.path}; gpucore pools by the mean, first or last token")
    return Description(
        origin=str(file.path),
        checkpoint=checkpoint,
        bare=True,
        stated_limit=None,
        open_encoder=lambda limit: encoder_from_gguf(file, limit),
        pooling=_GGUF_POOLINGS[pooling],
        head=(_normalize(checkpoint.model.architecture.width),),
    )


def _describe_folder(folder: Folder) -> Description:
    """With no modules.json, a model is the encoder followed by mean pooling."""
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
    named_class = config.get("tokenizer_class", str, "")
    checkpoint = Checkpoint.of(folder, within, config, causal=False)
    tokenizer_class, words = named_class or checkpoint.family.tokenizer, checkpoint.model.architecture.vocabulary
    arguments = _arguments(wrapper, "tokenizer_args", "processor_kwargs")
    tokenizer = read_tokenizer_settings(folder, within, wrapper, arguments, tokenizer_class, words, bare)
    pooling = Settings("") if bare else Settings.read(folder, later[0][1], "config.json")
    named = general.part("prompts")
    prompts = {name: named.get(name, str, "") for name in named.values}
    description = Description(
        origin=str(folder),
        checkpoint=checkpoint,
        bare=bare,
        stated_limit=tokenizer.limit,
        open_encoder=lambda limit: Encoder.from_file(
            folder.file(posixpath.join(within, "tokenizer.json")), limit, tokenizer.edit
        ),
        pooling=_pooling(pooling),
        pools_prompt=pooling.get("include_prompt", bool, True),
        head=tuple(_head(folder, later[1:], checkpoint.model.architecture.width)),
        prompts=prompts,
        default_prompt_name=general.choose("default_prompt_name", {name: name for name in ("", *prompts)}, ""),
        kept_dimensions=general.count("truncate_dim") if general.take("truncate_dim") else None,
    )
    if not 0 < description.most_tokens <= description.architecture.trained_context:
        raise FileFormat(f"pad_token_id in {config.origin} leaves no positions for a text")
    _arguments(wrapper, "model_args", "model_kwargs").refuse_unread(LOADING)
    # What is left may only be keys that cannot change a vector in sentence-transformers 6.3.
    wrapper.refuse_unread("unpad_inputs | backend")
    pooling.refuse_unread("(word_)?embedding_dimension")
    general.refuse_unread("__version__ | requirements | similarity_fn_name")
    return description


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
        module.refuse_unread("idx | kwargs")  # kwargs only names what a caller may pass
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


def _head(folder: Folder, modules: list[tuple[str, str]], width: int) -> Iterator[Step]:
    for kind, within in modules:
        # A Normalize module seldom has settings, and with no subfolder the file would be the encoder's.
        has_file = within or kind == "Dense"
        config = Settings.read(folder, within, "config.json", rare=kind != "Dense") if has_file else Settings("")
        config.only(**_ON_POOLED)
        step = _dense(config, within, width) if kind == "Dense" else _normalize(width)
        config.refuse_unread()
        width = step.outputs
        yield step


def _dense(config: Settings, within: str, width: int) -> Step:
    config.only(use_residual=False)
    activation = config.choose("activation_function", _DENSE_ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    inputs, outputs = config.count("in_features"), config.count("out_features")
    if inputs != width:
        raise ShapeMismatch(f"{within} takes vectors {inputs} wide, but is given {width}")
    weight: Any = Matrix((Stored("linear.weight", (outputs, inputs)),))
    bias = vector("linear.bias", outputs) if config.get("bias", bool, True) else None
    return Step(Projection((weight,), bias=bias, activation=activation), outputs, within)


def _normalize(width: int) -> Step:
    """A vector of unit length is one whose root mean square is 1 / sqrt(width)."""
    weight = Computed((), lambda: np.full(width, width**-0.5), "normalize")  # made only once tensors bear out `width`
    return Step(Norm(weight, epsilon=1e-24 / width), width)
