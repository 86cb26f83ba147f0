"""Which model made some vectors."""

import os

from gpucore.core.errors import InvalidArgument
from gpucore.core.sealed import Sealed
from gpucore.formats.files import PathLike


class Provenance(Sealed):
    """The two settings of an `Index` or a `Collection`."""

    _model: str | None = None
    _fingerprint: str | None = None

    @property
    def model(self) -> str | None:
        """The name of what made the vectors, if the caller says. It is saved with them."""
        return self._model

    @model.setter
    def model(self, name: PathLike | None) -> None:
        if not isinstance(name, str | os.PathLike | None):
            raise InvalidArgument(f"an index's model is a name or a path, not {type(name).__name__}")
        if (name := None if name is None else os.fspath(name)) != self._model:
            self._model, self._fingerprint = name, None

    @property
    def fingerprint(self) -> str | None:
        """That model's `Embedder.fingerprint`, which is saved too. Naming another model clears it."""
        return self._fingerprint

    @fingerprint.setter
    def fingerprint(self, fingerprint: str | None) -> None:
        if not isinstance(fingerprint, str | None):
            raise InvalidArgument(f"a fingerprint is a str, not {type(fingerprint).__name__}")
        self._fingerprint = fingerprint
