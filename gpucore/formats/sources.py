"""From the name that a user gives a model to its files."""

from gpucore.core.errors import FileFormat
from gpucore.formats.files import Folder, PathLike, names_folder
from gpucore.formats.gguf import GGUF


def open_model(name: PathLike, revision: str | None = None) -> GGUF | Folder:
    """A Hugging Face folder for a directory or "owner/repository", and otherwise a GGUF file."""
    if not names_folder(name):
        return GGUF.open(name, revision)
    folder = Folder.of(name, revision)
    if not any(folder.find(settings) for settings in ("config.json", "modules.json")):
        example = f"{name}:Q4_K_M" if folder.snapshot else f"{name}/model.gguf"
        check = "check the revision, or " if revision else ""  # a mirror's answer is the same for a wrong one
        raise FileFormat(f"config.json is missing from {folder}; {check}for GGUF files name one, as in {example}")
    return folder
