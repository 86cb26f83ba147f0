"""Staged copies in pieces of a test's own size."""

from gpucore.core import staging


def use_pieces_of(nbytes, monkeypatch, *devices):
    """A device keeps its staging memory, so each gets a stager that ends with the test."""
    monkeypatch.setattr(staging, "PIECE", nbytes)
    for device in devices:
        monkeypatch.setitem(vars(device), "_stager", staging.Stager(device))
