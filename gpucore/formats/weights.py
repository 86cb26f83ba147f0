"""A model's safetensors files, one or several, and putting them on a device."""

import contextlib
import posixpath
import time
from collections.abc import Iterable, Iterator, Mapping

from gpucore.core.buffer import fill_buffers
from gpucore.core.device import Device, pool_of
from gpucore.core.errors import Error, FileFormat, clear_frames
from gpucore.core.sealed import Sealed
from gpucore.core.tensor import Tensor
from gpucore.core.units import format_size
from gpucore.formats.files import Folder, PathLike, locate, names_folder, read_json
from gpucore.formats.safetensors import Entry, Safetensors
from gpucore.registry import resolve

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Weights(dict[str, Tensor], Sealed):
    """Tensors by name, with the time that it took to load them."""

    def __init__(self, tensors: Mapping[str, Tensor], seconds: float = 0.0) -> None:
        super().__init__(tensors)
        self.seconds = seconds

    @property
    def nbytes(self) -> int:
        """The device memory that the tensors hold together."""
        return sum(tensor.nbytes for tensor in self.values())

    def free(self) -> None:
        """Free every tensor now. Any later use of one raises."""
        for tensor in self.values():
            tensor.free()

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors, {format_size(self.nbytes)}, loaded in {self.seconds:.3g} s>"


def load_weights(
    path: PathLike,
    device: Device | str | None = None,
    *,
    names: Iterable[str] | None = None,
    revision: str | None = None,
) -> Weights:
    """Put a model's tensors, or those in `names`, on a device: all of them, or after any failure none.

    `path` is a safetensors file, the index of a sharded one, a model's folder, or a hub name ("owner/model" or
    "owner/model:file"). `revision` is a branch, tag or commit on the hub.
    """
    started = time.perf_counter()
    entries = find_weights(Folder.of(path, revision)) if names_folder(path) else _entries_of(*locate(path, revision))
    wanted = list(entries if names is None else [names] if isinstance(names, str) else dict.fromkeys(names))
    if missing := [name for name in wanted if name not in entries]:
        raise FileFormat(f"{path} has no tensor {', '.join(missing)}")
    device, nbytes = resolve(device), sum(entries[name].nbytes for name in wanted)
    pool_of(device).require(nbytes, str(path))
    with leaving_nothing(device):
        tensors = _upload([entries[name] for name in wanted], device)
    return Weights(tensors, time.perf_counter() - started)


def find_weights(folder: Folder, within: str = "") -> dict[str, Entry]:
    """Every tensor of the model in `folder`, or in its subfolder `within`. Only headers are read."""
    for name in (_SINGLE, _INDEX):
        if folder.find(name := posixpath.join(within, name)):
            return _entries_of(folder, name)
    raise FileFormat(
        f"{posixpath.join(within, _SINGLE)} is missing from {folder}, and so is {_INDEX}, which lists shards. "
        "gpucore reads no pickled weights, such as pytorch_model.bin; for safetensors of another name, give "
        "load_weights the file itself"
    )


@contextlib.contextmanager
def leaving_nothing(device: Device) -> Iterator[None]:
    """If a function called within fails, free what it allocated. Its traceback would otherwise keep that alive."""
    try:
        yield
    except BaseException as error:
        clear_frames(error)
        with contextlib.suppress(Error):
            device.release_cached()
        raise


def _upload(entries: list[Entry], device: Device) -> dict[str, Tensor]:
    weights = {}
    for entry in entries:
        weights[entry.name] = device.empty(entry.shape, entry.dtype, entry.name)
    fill_buffers(device, [(weights[entry.name].buffer, 0, entry.nbytes, entry.read) for entry in entries])
    return weights


def _entries_of(folder: Folder, name: str) -> dict[str, Entry]:
    path = folder.file(name)
    if not name.endswith(".json"):
        return dict(Safetensors.open(path).entries)
    match read_json(path):
        case {"weight_map": dict(homes)} if all(isinstance(shard, str) for shard in homes.values()):
            beside = posixpath.dirname(name)
            shards = {s: Safetensors.open(folder.file(posixpath.join(beside, s))) for s in sorted(set(homes.values()))}
        case _:
            raise FileFormat(f"{path} is no index of shards: it lacks a weight_map from tensors to file names")
    for tensor, shard in homes.items():
        if tensor not in shards[shard].entries:
            raise FileFormat(f"{shards[shard].path} has no tensor {tensor}, though {path.name} says so")
    return {tensor: shards[shard].entries[tensor] for tensor, shard in homes.items()}
