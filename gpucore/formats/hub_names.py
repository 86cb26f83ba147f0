"""Models on the Hugging Face hub, as people name them: "owner/repository:file", or the address of a page."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from gpucore.core.errors import InvalidArgument
from gpucore.core.files import as_path

_FILE_SUFFIXES = ".gguf", ".safetensors", ".json"  # "models/x.gguf" is a mistyped path, not a repository

_WORD = r"\w[\w.-]*"
_NAME = re.compile(f"({_WORD}/{_WORD})(?::(.+))?")
_ADDRESS = re.compile(
    rf"""(?:https?://)? (?:www\.)? (?:hf|huggingface)\.co / (?P<repo> {_WORD} / {_WORD}?) (?:\.git)?
    (?: : (?P<tag> [^?\#]+)
      | / (?:tree|blob|resolve|raw) / (?P<revision> refs/pr/\d+ | [^/?\#]+) (?: / (?P<path> [^?\#]+?))? )?
    /? (?: \? (?P<query> [^\#]*))? (?: \# .*)?""",
    re.VERBOSE | re.IGNORECASE,
)


class HubName(NamedTuple):
    repo: str
    file: str | None  # or a quantisation
    revision: str | None


def parse(name: object, revision: str | None = None) -> HubName | None:
    """None unless `name` is a string that names something on the hub. A file or folder of that name wins."""
    if not isinstance(name, str) or os.path.lexists(as_path(name)):
        return None
    if address := _ADDRESS.fullmatch(name.strip()):
        shown = parse_qs(address["query"] or "").get("show_file_info", [None])[0]  # the file that the page has open
        file, named = address["tag"] or shown or unquote(address["path"] or ""), unquote(address["revision"] or "main")
        if named != "main" and revision not in (None, named):
            raise InvalidArgument(f"{name} is at the revision {named}, but revision is {revision!r}")
        return HubName(address["repo"], file or None, revision if named == "main" else named)
    plain = _NAME.fullmatch(name)
    return HubName(plain[1], plain[2], revision) if plain and (plain[2] or not name.endswith(_FILE_SUFFIXES)) else None


def is_short(name: object) -> bool:
    """Whether it may be a repository's name without its owner, such as "all-MiniLM-L6-v2"."""
    if not isinstance(name, str) or os.path.lexists(name):
        return False
    return bool(re.fullmatch(_WORD, name)) and not name.endswith(_FILE_SUFFIXES)
