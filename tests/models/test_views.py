from pathlib import Path

import numpy as np
import pytest

from gpucore import dtypes
from gpucore.models import views

STACK = np.random.default_rng(0).standard_normal((3, 10, 6), np.float32)
ORDER = [7, 0, 3, 3, 9]


def view_of(array, dtype=dtypes.float32):
    def read(out, position):
        out[:] = array.reshape(-1).view(np.uint8)[position:][: out.size]

    return views.View("name", Path("file"), dtype, array.shape, read)


WHOLE = view_of(STACK)
CASES = {
    "stacked": (views.stacked([view_of(matrix) for matrix in STACK]), STACK),
    "run": (views.selected(WHOLE, range(4, 9)), STACK[:, 4:9]),
    "alternate": (views.selected(WHOLE, range(1, 10, 2)), STACK[:, 1::2]),
    "reordered": (views.selected(WHOLE, ORDER), STACK[:, ORDER]),
    "transposed": (views.transposed(WHOLE), STACK.swapaxes(1, 2)),
    "converted": (views.converted(WHOLE, dtypes.float16, 4), (4 * STACK).astype(np.float16)),
    "all": (
        views.converted(views.selected(views.transposed(WHOLE), range(0, 6, 2)), dtypes.float16),
        STACK.swapaxes(1, 2)[:, ::2].astype(np.float16),
    ),
}


@pytest.mark.parametrize("piece", [7, 100, 10_000])
@pytest.mark.parametrize("name", CASES)
def test_a_view_may_be_read_in_pieces_that_end_anywhere(name, piece):
    view, wanted = CASES[name]
    got = np.empty(wanted.nbytes, np.uint8)
    for start in range(0, got.size, piece):
        view.read(got[start : start + piece], start)
    assert got.tobytes() == wanted.tobytes()
    np.testing.assert_array_equal(view.values(), wanted.astype(np.float32), strict=True)


def test_microscaled_weights_are_e2m1_times_a_power_of_two():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 256, (2, 4, 3, 16), np.uint8), rng.integers(100, 150, (2, 4, 3), np.uint8)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(2, 4, 3, 32)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    wanted = (levels * 2.0 ** (scales[..., None] - 127.0)).reshape(2, 4, 96)
    view = views.microscaled(view_of(codes, dtypes.uint8), view_of(scales, dtypes.uint8))
    np.testing.assert_array_equal(views.selected(view, range(1, 4, 2)).values(), wanted[:, 1::2])
