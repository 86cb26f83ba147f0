"""What a model's settings say: its encoder, and the steps that sentence-transformers puts round it."""

import posixpath
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.core.locking import postponing_forks
from gpucore.embedding import jobs, modules
from gpucore.embedding.tokenizer_settings import read_tokenizer_settings
from gpucore.formats.encoder import Encoder
from gpucore.formats.files import Folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.settings import LOADING, Settings
from gpucore.models.architecture import Architecture
from gpucore.models.blocks import SummedEmbedding
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.encoder import Classifier, EncoderModel, Step

_GGUF_POOLINGS = {0: "mean", 1: "mean", 2: "first", 3: "last"}  # 0 is none, as in a bare encoder
_GGUF_RANK = 4  # the pooling_type of a cross-encoder
_SCORE_ACTIVATIONS = {
    f"torch.nn.{module}{name}": name.lower()
    for home, name in [("linear", "Identity"), ("activation", "Sigmoid"), ("activation", "Tanh")]
    for module in ("", f"modules.{home}.")
}


@attrs.frozen(kw_only=True)
class Description:
    origin: str
    checkpoint: Checkpoint
    bare: bool  # whether it lacks a modules.json
    stated_limit: int | None  # of tokens in a text
    open_encoder: Callable[[int | None], Encoder]  # gives the tokenizer, which cuts texts to so many tokens
    pooling: str = "mean"
    head: tuple[Step, ...] = ()
    pools_prompt: bool = True
    prompts: Mapping[str, str] = attrs.Factory(dict)
    default_prompt_name: str = ""
    kept_dimensions: int | None = None

    # A cross-encoder's.
    score_activation: str | None = None  # "identity", "sigmoid" or "tanh"
    token_types: bool = False  # whether the model is told which tokens are the second text's

    @property
    def model(self) -> EncoderModel:
        """As it is declared."""
        model = self.checkpoint.model
        assert isinstance(model, EncoderModel)
        if self.token_types and isinstance(model.embedding, SummedEmbedding):
            return attrs.evolve(model, embedding=model.embedding.with_two_types())
        return model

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
        positions = self.model.longest or self.architecture.trained_context
        return positions - (0 if self.padding_id is None else self.padding_id + 1)

    @property
    def max_tokens(self) -> int:
        return min(self.stated_limit or self.architecture.trained_context, self.most_tokens)

    @property
    def dimensions(self) -> int:
        """The width after the last step."""
        return self.head[-1].outputs if self.head else self.architecture.width


class _Files(NamedTuple):
    """A folder's description up to pooling, and the settings that have more to say."""

    description: Description
    general: Settings  # config_sentence_transformers.json
    config: Settings
    later: list[tuple[str, str]]  # the modules after the first


def describe(source: GGUF | Folder) -> Description:
    """Read an embedding model's settings, and refuse any that is neither honoured nor inert."""
    return _embedder_in_gguf(source) if isinstance(source, GGUF) else _embedder_in_folder(source)


def describe_reranker(source: GGUF | Folder) -> Description:
    """The same for a cross-encoder."""
    return _reranker_in_gguf(source) if isinstance(source, GGUF) else _reranker_in_folder(source)


def is_reranker(source: GGUF | Folder) -> bool:
    """A modules.json that pools a classifier's encoder makes it an embedder."""
    if isinstance(source, GGUF):
        return "cls.output.weight" in source.tensors
    if source.find("config.json") and not source.find("modules.json"):
        return jobs.is_classifier(Settings.read(source, "config.json").get("architectures", list, []))
    general = Settings.read(source, "config_sentence_transformers.json", optional=True)
    return general.get("model_type", str, "") == "CrossEncoder"


def _embedder_in_gguf(file: GGUF) -> Description:
    """The format has no key for normalising. llama.cpp does it, so a file's users expect that."""
    description = _read_gguf(file)
    key = f"{description.architecture.name}.pooling_type"
    if (pooling := file.get(key, int, 0)) not in _GGUF_POOLINGS:
        other = (
            ", so it is " + jobs.SCORER if pooling == _GGUF_RANK else "; gpucore pools by the mean, first or last token"
        )
        raise UnsupportedModel(f"{key} is {pooling} in {file.path}{other}")
    if not pooling and description.architecture.causal:
        raise UnsupportedModel(f"{file.path} has no {key}, so it is {jobs.WRITER}")
    dense = description.model.dense()
    head = (*dense, modules.normalize(dense[-1].outputs if dense else description.dimensions))
    return attrs.evolve(description, pooling=_GGUF_POOLINGS[pooling], head=head)


def _reranker_in_gguf(file: GGUF) -> Description:
    """The format has no key for the activation, so it is the one that sentence-transformers takes by default."""
    description = _read_gguf(file)
    if (output := file.tensors.get("cls.output.weight")) is None:
        raise jobs.no_classifier(file.path)
    if file.get("tokenizer.ggml.model", str) == "bert":
        lost = "llama.cpp's converter drops BERT's pooler, and does not say what DistilBERT's activation is"
        raise UnsupportedModel(f"{file.path} cannot give its model's scores, since {lost}; load its safetensors")
    return _classifying(description, output.shape[0] if len(output.shape) > 1 else 1, None)


def _read_gguf(file: GGUF) -> Description:
    with postponing_forks():
        from gpucore.formats.encoder_vocabulary import encoder_from_gguf  # folders load sooner without it

    return Description(
        origin=str(file.path),
        checkpoint=Checkpoint.of(file, causal=False),
        bare=True,
        stated_limit=None,
        open_encoder=lambda limit: encoder_from_gguf(file, limit),
    )


def _embedder_in_folder(folder: Folder) -> Description:
    """With no modules.json, a model is the encoder followed by mean pooling."""
    description, general, _, later = _read_folder(folder, scoring=False)
    pooling = Settings.read(folder, later[0][1], "config.json") if later else Settings("")
    description = attrs.evolve(
        description,
        pooling=modules.pooling_of(pooling),
        pools_prompt=pooling.get("include_prompt", bool, True),
        head=tuple(modules.head_of(folder, later[1:], description.architecture.width)),
        kept_dimensions=general.count("truncate_dim") if general.take("truncate_dim") else None,
    )
    pooling.refuse_unread("(word_)?embedding_dimension")
    general.refuse_unread("__version__ | requirements | similarity_fn_name")
    return description


def _reranker_in_folder(folder: Folder) -> Description:
    description, general, config, _ = _read_folder(folder, scoring=True)
    # Versions of sentence-transformers have kept it in three places. The newest counts.
    places = [(general, "activation_fn"), (config.part("sentence_transformers"), "activation_fn")]
    places.append((config, "sbert_ce_default_activation_function"))
    named = (settings.choose(key, _SCORE_ACTIVATIONS) for settings, key in places if settings.take(key))
    labels = config.count("num_labels", len(config.get("id2label", dict, {})) or 2)
    description = _classifying(description, labels, next(named, None))
    general.refuse_unread("__version__ | requirements | keep_in_fp32_modules")
    return description


def _classifying(description: Description, labels: int, activation: str | None) -> Description:
    if (declare := description.model.classifier) is None:
        raise UnsupportedModel(
            f"{description.origin} is a {description.architecture.name}, which gpucore only embeds with"
        )
    classifier: Classifier = declare(labels)
    activation = activation or ("sigmoid" if labels == 1 else "identity")
    return attrs.evolve(description, pooling=classifier.pooling, head=classifier.steps, score_activation=activation)


def _read_folder(folder: Folder, *, scoring: bool) -> _Files:
    folder.find("config.json")  # a hub's cache can note that a file is absent only once it holds another
    bare = folder.find("modules.json") is None
    general = Settings.read(folder, "config_sentence_transformers.json", optional=True, rare=bare)
    jobs.refuse_model_type(folder, general.get("model_type", str, "" if bare else "SentenceTransformer"), scoring)
    if bare:
        general = Settings("")  # sentence-transformers reads it only beside a modules.json
    (_, within), *later = [("Transformer", "")] if bare else modules.read_modules(folder, scoring=scoring)
    wrapper = Settings("") if bare else modules.read_wrapper(folder, within, scoring=scoring)

    config = Settings.read(folder, within, "config.json")
    config = config.overruled_by(modules.passed_on(wrapper, "config_args", "config_kwargs"))
    if scoring:
        jobs.expect_classifier(folder, config.get("architectures", list, []))
    else:
        jobs.refuse_architecture(folder, config.get("architectures", list, []), bare)
    named_class = config.get("tokenizer_class", str, "")
    checkpoint = Checkpoint.of(folder, within, config, causal=False)
    tokenizer_class, words = named_class or checkpoint.family.tokenizer, checkpoint.model.architecture.vocabulary
    arguments = modules.passed_on(wrapper, "tokenizer_args", "processor_kwargs")
    tokenizer = read_tokenizer_settings(folder, within, wrapper, arguments, tokenizer_class, words, bare)
    edit = tokenizer.edit_for_pairs if scoring else tokenizer.edit
    named = general.part("prompts")
    prompts = {name: named.get(name, str, "") for name in named.values}
    description = Description(
        origin=str(folder),
        checkpoint=checkpoint,
        bare=bare,
        stated_limit=tokenizer.limit_within(checkpoint.model.architecture.trained_context),
        open_encoder=lambda limit: Encoder.from_file(
            folder.file(posixpath.join(within, "tokenizer.json")), limit, edit
        ),
        prompts=prompts,
        default_prompt_name=general.choose("default_prompt_name", {name: name for name in ("", *prompts)}, ""),
        token_types=scoring and tokenizer.gives_types,
    )
    if description.most_tokens < 1 or (description.padding_id or 0) < -1:
        raise FileFormat(f"pad_token_id in {config.origin} leaves no positions for a text")
    modules.passed_on(wrapper, "model_args", "model_kwargs").refuse_unread(LOADING)
    # What is left may only be keys that cannot change a result in sentence-transformers 6.3.
    wrapper.refuse_unread("unpad_inputs | backend")
    return _Files(description, general, config, later)
