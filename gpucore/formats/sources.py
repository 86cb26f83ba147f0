"""From the name that a user gives a model to its files."""

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.formats.files import Folder, PathLike, names_folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.settings import Settings


def open_model(name: PathLike, revision: str | None = None) -> GGUF | Folder:
    """A Hugging Face folder for a directory or "owner/repository", and otherwise a GGUF file."""
    if not names_folder(name):
        if str(name).endswith((".safetensors", ".json")):
            raise FileFormat(f"{name} is only part of a model; name its folder or its repository")
        return GGUF.open(name, revision)
    folder = Folder.of(name, revision)
    if not any(folder.find(settings) for settings in ("config.json", "modules.json")):
        refuse_adapter(folder)
        example = f"{name}:Q4_K_M" if folder.snapshot else f"{name}/model.gguf"
        check = "check the revision, or " if revision else ""  # a mirror's answer is the same for a wrong one
        raise FileFormat(f"config.json is missing from {folder}; {check}for GGUF files name one, as in {example}")
    return folder


def refuse_adapter(folder: Folder, within: str = "") -> None:
    """Beside a whole model too, where transformers would apply it."""
    if (adapter := Settings.read(folder, within, "adapter_config.json", rare=True)).values:
        raise UnsupportedModel(f"{adapter.origin} describes a PEFT adapter; merge it into the weights first")
