"""Importing the libraries that a plain install lacks."""

import importlib
from types import ModuleType

from gpucore.core.errors import FeatureNotSupported
from gpucore.core.locking import postponing_forks


def require(module: str, extra: str = "models") -> ModuleType:
    """Import a library of one of our extras, or say how to get it."""
    try:
        with postponing_forks():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeatureNotSupported(
            f"this needs the package {error.name}, which comes with gpucore's `{extra}` extra; "
            f"in gpucore's source folder, run: pip install '.[{extra}]'"
        ) from error
