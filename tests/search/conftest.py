import pytest

from gpucore.search import passes


@pytest.fixture(autouse=True)
def screen_small_indexes(monkeypatch):
    """Test-sized indexes go the way of large ones, even on a large device."""
    monkeypatch.setattr(passes, "_SMALL", 512)
    monkeypatch.setattr(passes, "_SHARED_READS", 1)
