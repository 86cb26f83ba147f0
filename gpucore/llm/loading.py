"""From a model's name to a scheduler that is ready to run it."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, get_args

import attrs

from gpucore.core.device import Device
from gpucore.core.errors import BudgetExceeded, InvalidArgument, OutOfMemory, UnsupportedModel
from gpucore.core.info import Kind as DeviceKind
from gpucore.core.queues import refuse_recording
from gpucore.formats.files import Folder, PathLike
from gpucore.formats.sources import open_model
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind
from gpucore.formats.weights import leaving_nothing
from gpucore.llm.fitting import plan_memory
from gpucore.llm.placement import place
from gpucore.llm.plan import Limits, Part, Weights
from gpucore.llm.runner import Runner
from gpucore.llm.scheduler import Scheduler
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.loading import Loader, Progress, tensors_in
from gpucore.models.model import Model
from gpucore.models.mtp import ModelWithMTP
from gpucore.models.offload import Bulks, offload
from gpucore.registry import resolve

_DRAFTED_AT_ONCE = 4  # sequences

Devices: TypeAlias = Device | str | Sequence[Device | str] | None


def load_model(
    model: PathLike,
    device: Devices,
    *,
    revision: str | None,
    draft: PathLike | None,
    limits: Limits,
    progress: Progress | None,
) -> tuple[Scheduler, Tokenizer]:
    """After a failure nothing stays allocated."""
    checkpoint = _checkpoint(model, revision, limits)
    with ThreadPoolExecutor(1, "gpucore-tokenizer") as thread:
        tokenizer = thread.submit(Tokenizer, checkpoint.source)  # while the driver starts and the weights go up
        if isinstance(checkpoint.source, Folder):  # only building it shows its faults, and no weight is fetched yet
            tokenizer.result()
        loader = _loader(checkpoint, mtp=draft is None)
        if draft is not None:
            draft_checkpoint = _checkpoint(draft, None, limits)
            _compare_vocabularies(checkpoint, draft_checkpoint, f"the draft model {draft} and {model}")
            draft_loader = _loader(draft_checkpoint, mtp=False)
        devices = _fastest_first(device)
        with contextlib.ExitStack() as stack:
            for each in devices:
                refuse_recording(each, "load a model")
                stack.enter_context(leaving_nothing(each))
            try:
                if draft is None:
                    return Scheduler(_start(loader, devices, limits, progress)), tokenizer.result()
                return _start_both(loader, draft_loader, devices, limits, progress), tokenizer.result()
            except (BudgetExceeded, OutOfMemory) as error:
                if len(devices) > 1:
                    raise
                raise type(error)(f"{error.message}. {_how_to_split(devices[0])}") from None


def _how_to_split(device: Device) -> str:
    card = "cuda:0" if device.info.kind == "cpu" else device.id
    return f'To split a model over devices, name them all: device=["{card}", "cpu"], or --device {card}+cpu'


def device_names(names: str) -> list[str]:
    """Those in "cuda:0+cpu"."""
    if "+" in names and not all(map(str.strip, names.split("+"))):
        raise InvalidArgument(f'{names!r} lacks a device on one side of a "+"; it should read like "cuda:0+cpu"')
    return names.split("+")


def _fastest_first(device: Devices) -> list[Device]:
    """Those of one kind stay in the order given."""
    given = device_names(device) if isinstance(device, str) else device if isinstance(device, Sequence) else [device]
    if not (devices := [resolve(each) for each in given]):
        raise InvalidArgument("the list of devices is empty; name one, or pass None for the best")
    if repeated := [each.id for each in devices if devices.count(each) > 1]:
        raise InvalidArgument(f"{repeated[0]} is named twice among the devices")
    return sorted(devices, key=lambda each: get_args(DeviceKind).index(each.info.kind))


def _checkpoint(model: PathLike, revision: str | None, limits: Limits) -> Checkpoint:
    checkpoint = Checkpoint.of(open_model(model, revision), causal=True, context=limits.context)
    return attrs.evolve(checkpoint, model=checkpoint.model.with_cache(limits.cache_dtype))


def _loader(checkpoint: Checkpoint, *, mtp: bool) -> Loader[Model]:
    tensors = checkpoint.open_tensors()
    loader = Loader((mtp and ModelWithMTP.extend(checkpoint.model, tensors)) or checkpoint.model, tensors)
    tensors.refuse_unused(checkpoint.model.architecture.name)
    return loader


def _compare_vocabularies(first: Checkpoint, second: Checkpoint, names: str) -> None:
    """Models of one family pad theirs to different sizes, and may give other names to spare control tokens."""

    def words(checkpoint: Checkpoint) -> set[tuple[int, str]]:
        vocabulary = Tokenizer(checkpoint.source).vocabulary
        return {pair for pair in enumerate(vocabulary.tokens) if vocabulary.kinds[pair[0]] == Kind.NORMAL}

    if differing := words(first) ^ words(second):
        raise UnsupportedModel(f"{names} must have the same vocabulary, but they differ at token {min(differing)[0]}")


def _start(loader: Loader[Model], devices: list[Device], limits: Limits, progress: Progress | None) -> Runner:
    """The plan is made twice: a backend's layouts decide the weights' exact size."""
    declared, to_load = loader.declared, functools.partial(_to_load, loader)
    parts = place(declared, limits, devices, to_load)
    plan_memory(declared, limits, parts, to_load, loaded=False)
    model = _load(loader, parts, progress)
    loaded = functools.partial(_loaded, loader, model)  # in a traceback, a closure would keep the weights alive
    return Runner(model, plan_memory(declared, limits, parts, loaded, loaded=True), parts)


def _loaders(loader: Loader[Model], part: Part) -> tuple[Loader[Any], Loader[Any]]:
    """For what lies on its device, and for what that offloads."""
    bulks = Bulks.of(loader.declared, part.layers, part.offloaded)
    return loader.only(loader.declared.part(part.layers)).without(bulks), loader.only(bulks)


def _to_load(loader: Loader[Model], part: Part) -> Weights:
    own, offloaded = _loaders(loader, part)
    return Weights(own.sizes, offloaded.sizes, max(loader.only(offloaded.declared.blocks).sizes, default=0))


def _loaded(loader: Loader[Model], model: Model, part: Part) -> Weights:
    tensors = tensors_in(model.part(part.layers))
    own = [tensor.nbytes for tensor in tensors if tensor.device is part.device]
    offloaded = [tensor.nbytes for tensor in tensors if tensor.device is part.host]
    return _to_load(loader, part)._replace(own=own, offloaded=offloaded)


def _load(loader: Loader[Model], parts: list[Part], progress: Progress | None) -> Model:
    """Each weight goes from the files straight to its device."""
    model, before = loader.declared, 0
    loaders = [_loaders(loader, part) for part in parts]
    total = sum(each.matrix_bytes for pair in loaders for each in pair)

    def report(done: int, _: int) -> None:
        if progress:
            progress(before + done, total)

    def load(each: Loader[Any], device: Device) -> Any:
        nonlocal before
        record = each.load(device, report)
        before += each.matrix_bytes
        device.release_cached()
        return record

    for part, (own, offloaded) in zip(parts, loaders, strict=True):
        model = model.with_part(part.layers, load(own, part.device))
        if part.host:
            model = offload(model, part.offloaded, load(offloaded, part.host), part.device, part.host)
    return model


def _start_both(
    loader: Loader[Model], draft_loader: Loader[Model], devices: list[Device], limits: Limits, progress: Progress | None
) -> Scheduler:
    """The draft model goes first, whole on the fastest device with a cache of one context. The other has the rest."""
    model = loader.declared

    def both(part: Part) -> Weights:
        weights = _to_load(loader, part)
        return weights._replace(own=[*weights.own, *(draft_loader.sizes if part.device is devices[0] else [])])

    plan = plan_memory(model, limits, place(model, limits, devices, both), both, loaded=False)
    context = min(plan.context, draft_loader.declared.architecture.trained_context)
    # Where room is short, scratch for its longest passes would crowd the other model out.
    draft_limits = Limits(context, context, _DRAFTED_AT_ONCE, pass_tokens=plan.pass_tokens)
    try:
        draft = _start(draft_loader, devices[:1], draft_limits, None)
    except (BudgetExceeded, OutOfMemory) as error:
        raise type(error)(f"the draft model must lie whole on {devices[0].id}, but {error.message}") from None
    runner = _start(loader, devices, limits, progress)
    runner.plan = attrs.evolve(runner.plan, draft=draft.plan.total)
    return Scheduler(runner, draft)
