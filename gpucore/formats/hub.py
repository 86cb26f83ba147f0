"""The files of one commit of a Hugging Face repository, from the cache where it has them."""

import contextlib
import re
from pathlib import Path

from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats.extras import require

_REVISION = re.compile(r"\w[\w.+@#-]*(/\w[\w.+@#-]*)*")  # which also keeps its file within the cache's refs/
_COMMIT = re.compile("[0-9a-f]{40}")


class Snapshot:
    """One commit of a branch or tag: the cached one if that has the first file asked for, else the newest."""

    def __init__(self, repo: str, revision: str | None) -> None:
        if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
            raise InvalidArgument(f"revision must name a branch, a tag or a commit, not {revision!r}")
        self._repo, self._revision = repo, revision or "main"
        self._commit = self._revision if _COMMIT.fullmatch(self._revision) else ""
        self._witness = ""  # a file of the commit that is in the cache
        self._served = False  # whether the hub has shown that it still has the commit
        self._unreachable = False

    @property
    def _cache(self) -> Path:
        # The cache's layout is documented. Looking there ourselves saves importing an HTTP client at every start.
        return Path(require("huggingface_hub.constants").HF_HUB_CACHE, f"models--{self._repo.replace('/', '--')}")

    def find(self, name: str, rare: bool) -> Path | None:
        if commit := self._known_commit():
            if (path := self._cache / "snapshots" / commit / name).is_file():
                self._commit, self._witness = commit, name
                return path
            if (self._cache / ".no_exist" / commit / name).is_file():
                self._commit = commit
                return None
        if rare and self._unreachable:
            return None
        try:
            return self._fetch(name, rare)
        except FileFormat:
            if self._served or not (rare and self._witness):
                raise
            self._unreachable = True
            return None

    def cached_names(self) -> list[str]:
        """The files that are on disk."""
        if not (commit := self._known_commit()):
            return []
        root = self._cache / "snapshots" / commit
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    def names(self) -> list[str]:
        """Every file, according to the hub."""
        hub = require("huggingface_hub")
        try:
            return list(hub.list_repo_files(self._repo, revision=self._commit or self._revision))
        except Exception as error:
            raise FileFormat(f"listing the files of {self._repo} on the hub failed: {error}") from error

    def _known_commit(self) -> str:
        if self._commit:
            return self._commit
        ref = self._cache / "refs" / self._revision
        return ref.read_text().strip() if ref.is_file() else ""

    def _fetch(self, name: str, rare: bool) -> Path | None:
        hub = require("huggingface_hub")
        try:
            if rare:
                self._ask(name)
            path = Path(hub.hf_hub_download(self._repo, name, revision=self._commit or self._revision))
        except Exception as error:  # the HTTP client, and so its errors, differ between versions of the library
            self._check_absent(name, error)
            return None
        commit = path.parents[len(Path(name).parts) - 1].name
        if self._commit not in ("", commit):
            raise self._outdated()
        self._commit, self._served = commit, True
        return path

    def _ask(self, name: str) -> None:
        """Raise unless the hub has the file. Unlike a download, this fails at once without a network."""
        hub = require("huggingface_hub")
        hub.get_hf_file_metadata(hub.hf_hub_url(self._repo, name, revision=self._commit or self._revision))

    def _check_absent(self, name: str, error: Exception) -> None:
        """Raise, unless the failure to fetch a file means that there is none."""
        errors = require("huggingface_hub.errors")
        # A mirror's plain 404 comes wrapped as a failure to connect.
        reply = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(reply, "response", None), "status_code", None)
        if isinstance(reply, errors.RevisionNotFoundError):
            if self._commit in ("", self._revision):
                raise FileFormat(f"{self._repo} has no branch, tag or commit {self._revision}") from error
            raise self._outdated() from error
        if status == 404 and not isinstance(reply, errors.RepositoryNotFoundError):
            self._note_absent(name)
            return
        commit = self._known_commit()
        # Nothing but a download of the whole repository fetches .gitattributes.
        whole = commit and (self._cache / "snapshots" / commit / ".gitattributes").is_file()
        if whole and isinstance(error, errors.LocalEntryNotFoundError):
            self._commit, self._unreachable = commit, True
            return
        failed = f"{self._repo} is not on disk, and fetching its {name} from the hub failed"
        raise FileFormat(f"{failed}: {error}") from error

    def _note_absent(self, name: str) -> None:
        """The library does this for the hub itself, but not for a mirror."""
        if self._witness and not self._served:  # a mirror answers 404 too for a commit that it no longer has
            try:
                self._ask(self._witness)
            except Exception as error:
                raise self._outdated() from error
            self._served = True
        commit = self._known_commit()
        if commit and (self._cache / "snapshots" / commit).is_dir():  # or it may be the commit that is absent
            with contextlib.suppress(OSError):
                (note := self._cache / ".no_exist" / commit / name).parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def _outdated(self) -> FileFormat:
        return FileFormat(
            f"only part of {self._repo} is in the cache, from commit {self._commit}, which the hub no longer serves; "
            f"delete {self._cache} to fetch the newest"
        )
