"""The files in which sentence-transformers lists the steps round an encoder, and their settings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucore.core.errors import FileFormat, ShapeMismatch, UnsupportedModel
from gpucore.embedding import jobs
from gpucore.formats.files import Folder, read_json
from gpucore.formats.settings import Settings
from gpucore.models.encoder import Step
from gpucore.models.parameters import Computed, Matrix, Stored, vector
from gpucore.ops import Norm, Projection

_DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    **{f"torch.nn.modules.activation.{name}": name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
_POOLINGS = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
_POOLING_FLAGS = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls"}  # as older files spell them
# Of sentence_bert_config.json, in the order that they are looked for.
_WRAPPER_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ON_POOLED = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# The Transformer module's task, the output that it takes from transformers, and its own name for that.
_EMBEDDING = "feature-extraction", "last_hidden_state", "token_embeddings"
_SCORING = "sequence-classification", "logits", "scores"


def read_modules(folder: Folder, *, scoring: bool) -> list[tuple[str, str]]:
    """The kind and subfolder of each step."""
    if not isinstance(listed := read_json(path := folder.file("modules.json")), list):
        raise FileFormat(f"{path} must hold a list of modules")
    modules = [Settings.of(path, module) for module in listed]
    types = [module.get("type", str) for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else "" for name in types]
    if scoring:
        if kinds != ["Transformer"]:
            raise UnsupportedModel(f"{path} lists the modules {types}; gpucore reranks with a Transformer alone")
    elif kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        jobs.refuse_modules(folder, types)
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


def read_wrapper(folder: Folder, within: str, *, scoring: bool) -> Settings:
    files = (
        Settings.read(folder, within, f"sentence_{name}_config.json", optional=True, rare=name != "bert")
        for name in _WRAPPER_NAMES
    )
    wrapper = next((file for file in files if file.values), Settings(""))
    task, given, taken = _SCORING if scoring else _EMBEDDING
    wrapper.only(transformer_task=task, module_output_name=taken, processing_kwargs={})
    wrapper.only(modality_config={"text": {"method": "forward", "method_output_name": given}})
    return wrapper


def passed_on(wrapper: Settings, older: str, newer: str) -> Settings:
    """What the wrapper hands on to one of transformers' loaders. Of its two names, the older wins."""
    parts = wrapper.part(older), wrapper.part(newer)
    return parts[0] if older in wrapper.values else parts[1]


def pooling_of(settings: Settings) -> str:
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key in settings.values if key.startswith(prefix) and settings.take(key)]
    modes = settings.take("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags] or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else modes
    return Settings(settings.origin, {"pooling": mode}).choose("pooling", _POOLINGS)


def head_of(folder: Folder, modules: list[tuple[str, str]], width: int) -> Iterator[Step]:
    for kind, within in modules:
        # A Normalize module seldom has settings, and with no subfolder the file would be the encoder's.
        has_file = within or kind == "Dense"
        config = Settings.read(folder, within, "config.json", rare=kind != "Dense") if has_file else Settings("")
        config.only(**_ON_POOLED)
        step = _dense(config, within, width) if kind == "Dense" else normalize(width)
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


def normalize(width: int) -> Step:
    """A vector of unit length is one whose root mean square is 1 / sqrt(width)."""
    weight = Computed((), lambda: np.full(width, width**-0.5), "normalize")  # made only once tensors bear out `width`
    return Step(Norm(weight, epsilon=1e-24 / width), width)
