"""From a model's name to a scheduler that is ready to run it."""

from concurrent.futures import ThreadPoolExecutor

from gpucore.core.device import Device
from gpucore.core.errors import FeatureNotSupported
from gpucore.core.queues import refuse_recording
from gpucore.formats.files import PathLike
from gpucore.formats.sources import open_model
from gpucore.formats.tokenizer import Tokenizer
from gpucore.formats.weights import leaving_nothing
from gpucore.llm.plan import Limits, plan_memory
from gpucore.llm.runner import Runner
from gpucore.llm.scheduler import Scheduler
from gpucore.models.checkpoint import Checkpoint
from gpucore.models.loading import Loader, Progress, tensors_in
from gpucore.models.model import Model
from gpucore.registry import resolve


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
    if draft is not None:
        raise FeatureNotSupported("a draft model cannot be loaded yet")
    checkpoint = Checkpoint.of(open_model(model, revision), causal=True, context=limits.context)
    tensors = checkpoint.open_tensors()
    loader = Loader(checkpoint.model, tensors)
    tensors.refuse_unused(checkpoint.model.architecture.name)
    with ThreadPoolExecutor(1, "gpucore-tokenizer") as thread:
        tokenizer = thread.submit(Tokenizer, checkpoint.source)  # while the driver starts and the weights go up
        device = resolve(device)
        refuse_recording(device, "load a model")
        with leaving_nothing(device):
            return Scheduler(_start(loader, device, limits, progress)), tokenizer.result()


def _start(loader: Loader[Model], device: Device, limits: Limits, progress: Progress | None) -> Runner:
    """The plan is made twice: a backend's layouts decide the weights' exact size."""
    plan_memory(loader.declared, limits, device, to_load=loader.sizes)
    model = loader.load(device, progress)
    device.release_cached()
    loaded = sum(tensor.nbytes for tensor in tensors_in(model))
    return Runner(model, plan_memory(model, limits, device, loaded=loaded), device)
