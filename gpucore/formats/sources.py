"""From the name that a user gives a model to its files."""

import contextlib
from collections.abc import Sequence

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.formats import gguf_names, hub_names
from gpucore.formats.files import Folder, PathLike, names_folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.hub import Snapshot
from gpucore.formats.settings import Settings

# The owners that sentence-transformers puts before a short name.
EMBEDDERS, RERANKERS = "sentence-transformers", "cross-encoder"


def open_model(name: PathLike, revision: str | None = None, owners: Sequence[str] = ()) -> GGUF | Folder:
    """A Hugging Face folder or a GGUF file, for any name in docs/hub.md. A short one is looked for among `owners`."""
    if owners and hub_names.is_short(name):
        return _open_short(str(name), revision, owners)
    if not names_folder(name):
        hub = hub_names.parse(name)
        if str(hub.file if hub else name).endswith((".safetensors", ".json")):
            raise FileFormat(f"{name} is only part of a model; name its folder or its repository")
        return GGUF.open(name, revision)
    folder = Folder.of(name, revision)
    if folder.snapshot and (file := _only_gguf(folder.snapshot, str(folder))):
        return GGUF.open(f"{folder.location}:{file}", folder.revision)
    if not any(folder.find(settings) for settings in ("config.json", "modules.json")):
        refuse_adapter(folder)
        example = f"{folder.location}:Q4_K_M" if folder.snapshot else f"{name}/model.gguf"
        check = "check the revision, or " if folder.revision else ""  # a mirror's answer is the same for a wrong one
        raise FileFormat(f"config.json is missing from {folder}; {check}for GGUF files name one, as in {example}")
    return folder


def refuse_adapter(folder: Folder, within: str = "") -> None:
    """Beside a whole model too, where transformers would apply it."""
    if (adapter := Settings.read(folder, within, "adapter_config.json", rare=True)).values:
        raise UnsupportedModel(f"{adapter.origin} describes a PEFT adapter; merge it into the weights first")


def _open_short(name: str, revision: str | None, owners: Sequence[str]) -> GGUF | Folder:
    repos = [f"{owner}/{name}" for owner in owners]
    failures = []
    for repo in [repo for repo in repos if Snapshot(repo, revision).cached_names()] or repos:
        try:
            return open_model(repo, revision)
        except FileFormat as error:
            failures.append(error)
    raise FileFormat(
        f"{name} does not exist on disk, and did not open as {' or '.join(repos)}; give a path, or a hub name with its "
        f"owner ({failures[0].message})"
    ) from failures[0]


def _only_gguf(snapshot: Snapshot, origin: str) -> str | None:
    """The model of a repository that has GGUF files and no safetensors. Many of those have a config.json too."""

    def has_safetensors() -> bool:
        return any(name.endswith(".safetensors") for name in names)

    names = snapshot.cached_names()
    if not has_safetensors():
        with contextlib.suppress(FileFormat):  # out of reach, which leaves the cached files
            names = snapshot.names()
    return None if has_safetensors() else gguf_names.only_model(names, origin)
