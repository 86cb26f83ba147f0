"""From a model's name to a scheduler that is ready to run it."""

from concurrent.futures import ThreadPoolExecutor

import attrs

from gpucore.core.device import Device
from gpucore.core.errors import UnsupportedModel
from gpucore.core.queues import refuse_recording
from gpucore.formats.files import PathLike
from gpucore.formats.sources import open_model
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.vocabulary import Kind
from gpucore.formats.weights import leaving_nothing
from gpucore.llm.plan import Limits, plan_memory
from gpucore.llm.runner import Runner
from gpucore.llm.scheduler import Scheduler
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.loading import Loader, Progress, tensors_in
from gpucore.models.model import Model
from gpucore.models.mtp import ModelWithMTP
from gpucore.registry import resolve

_DRAFTED_AT_ONCE = 4  # sequences


def load_model(
    model: PathLike,
    device: Device | str | None,
    *,
    revision: str | None,
    draft: PathLike | None,
    limits: Limits,
    progress: Progress | None,
) -> tuple[Scheduler, Tokenizer]:
    """After a failure nothing stays allocated."""
    checkpoint, loader = _open(model, revision, limits, mtp=draft is None)
    if draft is not None:
        draft_checkpoint, draft_loader = _open(draft, None, limits, mtp=False)
        _compare_vocabularies(checkpoint, draft_checkpoint, f"the draft model {draft} and {model}")
    with ThreadPoolExecutor(1, "gpucore-tokenizer") as thread:
        tokenizer = thread.submit(Tokenizer, checkpoint.source)  # while the driver starts and the weights go up
        device = resolve(device)
        refuse_recording(device, "load a model")
        with leaving_nothing(device):
            if draft is None:
                return Scheduler(_start(loader, device, limits, progress)), tokenizer.result()
            return _start_both(loader, draft_loader, device, limits, progress), tokenizer.result()


def _open(model: PathLike, revision: str | None, limits: Limits, *, mtp: bool) -> tuple[Checkpoint, Loader[Model]]:
    checkpoint = Checkpoint.of(open_model(model, revision), causal=True, context=limits.context)
    tensors = checkpoint.open_tensors()
    loader = Loader((mtp and ModelWithMTP.extend(checkpoint.model, tensors)) or checkpoint.model, tensors)
    tensors.refuse_unused(checkpoint.model.architecture.name)
    return checkpoint, loader


def _compare_vocabularies(first: Checkpoint, second: Checkpoint, names: str) -> None:
    """Models of one family pad theirs to different sizes, and may give other names to spare control tokens."""

    def words(checkpoint: Checkpoint) -> set[tuple[int, str]]:
        vocabulary = Tokenizer(checkpoint.source).vocabulary
        return {pair for pair in enumerate(vocabulary.tokens) if vocabulary.kinds[pair[0]] == Kind.NORMAL}

    if differing := words(first) ^ words(second):
        raise UnsupportedModel(f"{names} must have the same vocabulary, but they differ at token {min(differing)[0]}")


def _start(loader: Loader[Model], device: Device, limits: Limits, progress: Progress | None) -> Runner:
    """The plan is made twice: a backend's layouts decide the weights' exact size."""
    plan_memory(loader.declared, limits, device, to_load=loader.sizes)
    model = loader.load(device, progress)
    device.release_cached()
    loaded = sum(tensor.nbytes for tensor in tensors_in(model))
    return Runner(model, plan_memory(model, limits, device, loaded=loaded), device)


def _start_both(
    loader: Loader[Model], draft_loader: Loader[Model], device: Device, limits: Limits, progress: Progress | None
) -> Scheduler:
    """The draft model goes first, with a cache of one context, and the other plans with what is left."""
    context = plan_memory(loader.declared, limits, device, to_load=loader.sizes + draft_loader.sizes).context
    context = min(context, draft_loader.declared.architecture.trained_context)
    draft = _start(draft_loader, device, Limits(context, context, _DRAFTED_AT_ONCE), None)
    runner = _start(loader, device, limits, progress)
    runner.plan = attrs.evolve(runner.plan, draft=draft.plan.total)
    return Scheduler(runner, draft)
