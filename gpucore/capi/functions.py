"""What each function of `gpucore.h` does, under its name less `gpucore_`. The header documents them.

Handles and strings arrive as objects, and a struct is returned as a dict. Workloads are imported when first used.
"""

import collections
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import gpucore
from gpucore.capi import launching
from gpucore.capi.values import CData, array, items, json_object, keywords, text
from gpucore.core.buffer import Buffer
from gpucore.core.device import Device
from gpucore.core.errors import DeviceNotFound, InvalidArgument, suggest
from gpucore.core.info import DeviceInfo

if TYPE_CHECKING:
    from gpucore.embedding import Embedder
    from gpucore.llm import LLM, Generation
    from gpucore.search import Index

Struct: TypeAlias = dict[str, Any]

warnings: collections.deque[str] = collections.deque(maxlen=100)


def next_warning() -> str | None:
    try:
        return warnings.popleft()
    except IndexError:
        return None


def version() -> str:
    return gpucore.__version__


# Devices and buffers.


def device_count() -> int:
    return len(gpucore.devices())


def device_at(rank: int) -> Struct:
    if rank >= len(devices := gpucore.devices()):
        raise DeviceNotFound(f"there are {len(devices)} usable devices, so none has the rank {rank}")
    return _described(devices[rank])


def pick(request: str | None) -> Device:
    return gpucore.pick(request)


def device_describe(device: Device) -> Struct:
    return _described(device.info)


def device_supports(device: Device, feature: str) -> bool:
    return device.supports(feature)


def device_memory(device: Device) -> Struct:
    memory = device.memory()
    budget = -1 if memory.budget is None else memory.budget
    return _attributes(memory, "total", "free", "used", "peak", "cached", "available") | {"budget": budget}


def device_set_budget(device: Device, nbytes: int) -> None:
    device.set_budget(None if nbytes == -1 else nbytes)


def device_health(device: Device) -> None:
    device.health().check()


def device_synchronize(device: Device) -> None:
    device.synchronize()


def buffer_allocate(device: Device, nbytes: int) -> Buffer:
    return device.allocate(nbytes)


def buffer_size(buffer: Buffer) -> int:
    return buffer.nbytes


def buffer_write(buffer: Buffer, offset: int, data: CData, nbytes: int) -> None:
    buffer.write(array(data, (nbytes,), np.uint8, "data"), offset)


def buffer_read(buffer: Buffer, offset: int, data: CData, nbytes: int) -> None:
    buffer.read(offset=offset, out=array(data, (nbytes,), np.uint8, "data"))


# Kernels.


def kernel_compile(device: Device, source: str, name: str | None, extra: str | None) -> launching.LoadedKernel:
    return launching.LoadedKernel(_call(gpucore.Kernel, source, name, more=json_object(extra)), device)


def kernel_launch(kernel: launching.LoadedKernel, geometry: CData, arguments: CData, count: int) -> None:
    kernel.launch(geometry, items(arguments, count, "arguments"))


# Search.


def index_create(device: Device, width: int, metric: str) -> "Index":
    from gpucore.search import Index

    return Index(array(None, (0, width), np.float32, "the index"), metric, device)


def index_load(device: Device, path: str) -> "Index":
    from gpucore.search import Index

    return Index.load(path, device)


def index_save(index: "Index", path: str) -> None:
    index.save(path)


def index_describe(index: "Index") -> Struct:
    return {"metric": index.metric, "width": index.width, "rows": len(index)}


def index_add(index: "Index", vectors: CData, count: int, ids: CData) -> None:
    added = index.add(array(vectors, (count, index.width), np.float32, "vectors"))
    if ids:
        array(ids, (count,), np.int64, "ids")[:] = added


def index_remove(index: "Index", ids: CData, count: int) -> None:
    index.remove(array(ids, (count,), np.int64, "ids"))


def index_search(index: "Index", queries: CData, count: int, k: int, scores: CData, ids: CData) -> None:
    outputs = array(scores, (count, k), np.float32, "scores"), array(ids, (count, k), np.int64, "ids")
    results = index.search(array(queries, (count, index.width), np.float32, "queries"), k)
    for output, result, padding in zip(outputs, results, (np.nan, -1), strict=True):
        found = result.shape[1]
        output[:, :found], output[:, found:] = result, padding


# Embeddings.


def embedder_load(device: Device, model: str, extra: str | None) -> "Embedder":
    from gpucore.embedding import Embedder

    return _call(Embedder.load, model, device, more=json_object(extra))  # type: ignore[no-any-return]


def embedder_describe(embedder: "Embedder") -> Struct:
    return _attributes(embedder, "dimensions", "max_tokens") | {"weight_bytes": embedder.nbytes}


def embed(embedder: "Embedder", texts: CData, count: int, extra: str | None, vectors: CData, dimensions: int) -> None:
    output = array(vectors, (count, dimensions), np.float32, "vectors")
    strings = [text(each, f"text {number}") for number, each in enumerate(items(texts, count, "texts"))]
    output[:] = _call(embedder.encode, strings, dimensions=dimensions, more=json_object(extra))


def embedder_check_residency(embedder: "Embedder") -> None:
    embedder.check_residency()


# Language models.


def llm_load(device: Device, model: str) -> "LLM":
    from gpucore.llm import LLM

    return LLM.load(model, device)


def llm_load_with(devices: str | None, model: str, options: CData) -> "LLM":
    from gpucore.llm import LLM

    return _call(LLM.load, model, devices, more=keywords(options))  # type: ignore[no-any-return]


def llm_describe(llm: "LLM") -> Struct:
    return {
        "architecture": llm.architecture.name,
        "devices": "+".join(device.id for device in llm.devices),
        "context": llm.context,
        "vocabulary": llm.architecture.vocabulary,
        "weight_bytes": llm.plan.weights,
        "cache_bytes": llm.plan.cache,
        "scratch_bytes": llm.plan.scratch,
        "total_bytes": llm.plan.total,
    }


def llm_check_residency(llm: "LLM") -> None:
    llm.check_residency()


def generate(llm: "LLM", prompt: str, options: CData) -> "Generation":
    return llm.generate(prompt, **_options(options))


def chat(llm: "LLM", messages: CData, count: int, options: CData) -> "Generation":
    return llm.chat([keywords(each) for each in items(messages, count, "messages")], **_options(options))


def next_token(generation: "Generation") -> str | None:
    token = next(generation, None)
    return None if token is None else token.text


def next_token_info(generation: "Generation") -> Struct | None:
    if (token := next(generation, None)) is None:
        return None
    return _attributes(token, "text", "reasoning", "id", "logprob") | {"text_bytes": len(token.text.encode())}


def generation_message(generation: "Generation") -> str:
    return json.dumps(generation.wait().message, ensure_ascii=False)


def generation_describe(generation: "Generation") -> Struct:
    return _attributes(generation, "finish_reason", "prompt_tokens", "cached_tokens", "completion_tokens")


def cancel(generation: "Generation") -> None:
    generation.close()


LENDING = {next_token, next_token_info, generation_message}  # the strings of all others last for the process


def _attributes(source: object, *names: str) -> Struct:
    return {name: getattr(source, name) for name in names}


def _described(info: DeviceInfo) -> Struct:
    names = "id", "backend", "name", "kind", "driver_version", "runtime_version", "memory", "level", "units"
    return _attributes(info, *names)


def _options(struct: CData) -> dict[str, Any]:
    options = keywords(struct)
    if misplaced := options.keys() & {"prompt", "messages"}:
        raise InvalidArgument(f"{min(misplaced)} is an argument of the call, and cannot be in extra")
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are strings, where these are token ids
        options["logit_bias"] = {int(token) if token.isdecimal() else token: bias for token, bias in biases.items()}
    return options


def _call(function: Callable[..., Any], *arguments: Any, more: dict[str, Any], **given: Any) -> Any:
    """Call with `more` keywords, of which a wrong one is the caller's mistake and no TypeError."""
    if more:
        parameters = inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters.values()
        known = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - given.keys()
        if unknown := more.keys() - known:
            raise InvalidArgument(suggest("option", min(unknown), known))
    return function(*arguments, **given, **more)
