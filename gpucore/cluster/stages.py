"""Embedding, reranking and generation as stages of Ray Data. Each worker loads the model once, on its own device."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import pyarrow as pa

from gpucore.cluster.connection import device_name, gpu_count, placement
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, suggest
from gpucore.core.files import as_path
from gpucore.core.locking import postponing_forks
from gpucore.embedding import Embedder, Reranker
from gpucore.formats.files import PathLike
from gpucore.llm import LLM, Generation, Options
from gpucore.llm.options import from_keywords
from gpucore.ops.search.scoring import expect_count

if TYPE_CHECKING:
    from ray.data import Dataset


@attrs.frozen
class _StageConfig:
    model: str
    device: str | None = attrs.field(converter=device_name)
    load: Mapping[str, Any]  # keywords for the model's `load`
    columns: tuple[str, ...]  # that it reads
    output: str
    options: Mapping[str, Any]  # keywords for each call


def embed(
    dataset: "Dataset",
    model: PathLike,
    *,
    column: str = "text",
    output: str = "embedding",
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    device: str | None = None,
    load: Mapping[str, Any] | None = None,
    workers: int | None = None,
    batch_size: int = 4096,
    ray_options: Mapping[str, Any] | None = None,
) -> "Dataset":
    """Adds `output`, the vector of each text in `column`, and `{output}_truncated`. `load` goes to `Embedder.load`."""
    options = {"prompt": prompt, "prompt_name": prompt_name, "dimensions": dimensions}
    config = _StageConfig(_locate(model), device, _checked(Embedder, load), (column,), output, options)
    return _staged(dataset, Embed, config, workers, batch_size, ray_options)


def rerank(
    dataset: "Dataset",
    model: PathLike,
    *,
    query_column: str = "query",
    column: str = "text",
    output: str = "score",
    device: str | None = None,
    load: Mapping[str, Any] | None = None,
    workers: int | None = None,
    batch_size: int = 4096,
    ray_options: Mapping[str, Any] | None = None,
) -> "Dataset":
    """Adds `output`, the score of each row's text for its query, and `{output}_truncated`.

    `load` goes to `Reranker.load`.
    """
    config = _StageConfig(_locate(model), device, _checked(Reranker, load), (query_column, column), output, {})
    return _staged(dataset, Rerank, config, workers, batch_size, ray_options)


def generate(
    dataset: "Dataset",
    model: PathLike,
    *,
    column: str = "prompt",
    output: str = "reply",
    device: str | None = None,
    load: Mapping[str, Any] | None = None,
    workers: int | None = None,
    batch_size: int = 256,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> "Dataset":
    """Adds `output`, the reply to each text, list of ids or list of messages in `column`, and `{output}_finish_reason`.

    `load` goes to `LLM.load`, and the other keywords are those of `LLM.generate`.
    """
    options = attrs.asdict(from_keywords(Options, options))  # a mistake shows now, and not in a worker
    config = _StageConfig(_locate(model), device, _checked(LLM, load), (column,), output, options)
    return _staged(dataset, Generate, config, workers, batch_size, ray_options)


def _locate(model: PathLike) -> str:
    """Workers have another working directory."""
    path = as_path(model)
    return str(path.absolute() if path.exists() else model)


def _staged(
    dataset: "Dataset",
    stage: type["_Stage"],
    config: _StageConfig,
    workers: int | None,
    batch_size: int,
    ray_options: Mapping[str, Any] | None,
) -> "Dataset":
    with postponing_forks():
        from ray.data import ActorPoolStrategy, Dataset  # slow to import, and every shard's actor imports this package

    if not isinstance(dataset, Dataset):
        raise InvalidArgument(
            f"a stage takes a Ray Dataset, not a {type(dataset).__name__}; "
            "make one with ray.data.from_items or from_pandas"
        )
    workers, options = placement("workers", workers, ray_options)
    batch_size = expect_count("batch_size", batch_size, 1)
    # A stage keeps its GPUs while it waits for the next to take its rows, so two that do not fit would wait forever.
    if (held := _gpus_held(dataset)) and held + workers * (options["num_gpus"] or 0) > gpu_count():
        dataset = dataset.materialize()
    return dataset.map_batches(
        stage,
        fn_constructor_args=(config,),
        batch_size=batch_size,
        batch_format="pyarrow",  # so that the other columns keep their types
        compute=ActorPoolStrategy(size=workers),
        **options,
    )


def _gpus_held(dataset: "Dataset") -> float:
    """By the pools of actors that it has yet to run. Ray has no public view of them."""
    steps: Any = dataset._logical_plan.dag.post_order_iter()
    pools = ((step, getattr(getattr(step, "compute", None), "min_size", 0)) for step in steps)
    return float(sum(size * (step.ray_remote_args.get("num_gpus") or 0) for step, size in pools if size))


def _checked(kind: type[Embedder | Reranker | LLM], load: Mapping[str, Any] | None) -> Mapping[str, Any]:
    known = [each.name for each in inspect.signature(kind.load).parameters.values() if each.kind is each.KEYWORD_ONLY]
    if unknown := set(load or ()).difference(known):
        raise InvalidArgument(f"load: {suggest('option', min(unknown), known)}")
    return dict(load or {})  # a copy, since the stage runs later


class _Stage:
    """The model loads at the first batch, since Ray restarts an actor that fails to start instead of reporting it."""

    kind: type[Embedder | Reranker | LLM]
    suffix: str  # of the second column's name

    def __init__(self, config: _StageConfig) -> None:
        self.config = config
        self.model: Any = None

    def __call__(self, batch: pa.Table) -> pa.Table:
        config = self.config
        outputs = config.output, f"{config.output}_{self.suffix}"
        for column in config.columns:
            if column not in batch.column_names:
                raise InvalidArgument(suggest("column", column, batch.column_names))
            if batch[column].null_count:
                raise InvalidArgument(f"some rows have no {column!r}; filter them out, or fill them in")
        if taken := set(outputs) & set(batch.column_names):
            raise InvalidArgument(f"the dataset already has a column {min(taken)!r}; give another output")
        self.model = self.model or self.kind.load(config.model, config.device, **config.load)
        inputs = (batch[column].to_pylist() for column in config.columns)
        for name, values in zip(outputs, self.run(*inputs), strict=True):
            batch = batch.append_column(name, values)
        return batch

    def run(self, *columns: list[Any]) -> tuple[pa.Array, pa.Array]:
        raise NotImplementedError


class Embed(_Stage):
    kind, suffix = Embedder, "truncated"

    def run(self, *columns: list[Any]) -> tuple[pa.Array, pa.Array]:
        result = self.model.embed(*columns, **self.config.options)
        return _column(result.vectors), pa.array(result.truncated)


class Rerank(_Stage):
    kind, suffix = Reranker, "truncated"

    def run(self, *columns: list[Any]) -> tuple[pa.Array, pa.Array]:
        result = self.model.score_pairs(*columns)
        return _column(result.scores), pa.array(result.truncated)


def _column(values: Array) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


class Generate(_Stage):
    kind, suffix = LLM, "finish_reason"

    def run(self, *columns: list[Any]) -> tuple[pa.Array, pa.Array]:
        replies: list[Generation] = self.model.generate_batch(map(self._prompt, *columns), **self.config.options)
        texts, reasons = [reply.text for reply in replies], [reply.finish_reason for reply in replies]
        return pa.array(texts, pa.string()), pa.array(reasons, pa.string())

    def _prompt(self, value: Any) -> Any:
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return value
        # Arrow gives every message the keys that any has.
        messages = [{key: item for key, item in (message or {}).items() if item is not None} for message in value]
        return self.model.tokenizer.encode_chat(messages)
