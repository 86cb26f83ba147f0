import numpy as np
import pytest

from gpucore.core.staging import Stager


@pytest.mark.parametrize("refused", [False, True])
def test_large_copies_work_whether_or_not_the_driver_registers_pages(cuda, monkeypatch, refused):
    from gpucore_cuda import pinned

    if refused:
        monkeypatch.setattr(pinned, "_PORTABLE", 1 << 20)  # no such flag
        monkeypatch.setattr(pinned, "allocate", lambda device, nbytes: np.empty(nbytes, np.uint8))
    monkeypatch.setitem(vars(cuda), "_stager", Stager(cuda))
    values = np.random.default_rng(0).integers(0, 1 << 62, 5 << 20)
    assert np.array_equal(cuda.asarray(values).numpy(), values)
