"""Host data, sizes and requests are understood or refused."""

import datetime
from decimal import Decimal

import numpy as np
import pytest

import gpucore
from gpucore.core.units import parse_size

MASKED = np.ma.array([1.0, -999.0], mask=[False, True])


@pytest.mark.parametrize("dtype", [None, "float32", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (MASKED, "masked"),
        ([MASKED, MASKED], "masked"),
        ([[[1.0, 2.0]], [MASKED]], "masked"),
        ([[1], [2, 3]], "inhomogeneous"),
        ({1, 2}, "a set"),
        ({1: 2}, "a dict"),
        ({1: 2}.values(), "a dict_values"),
        ((each for each in [1, 2]), "a generator"),
        ([1, None], "a NoneType"),
        (["1", "2"], "strings"),
        (b"12", "bytes"),
        (np.array(["2020-01-01"], "datetime64[D]"), "dates"),
        ([datetime.date.min], "a date"),
    ],
)
def test_what_is_not_plain_numbers_is_refused(mock, values, cause, dtype):
    with pytest.raises(gpucore.Error, match=cause):
        mock.asarray(values, dtype)


def test_a_mask_is_refused_on_every_way_in(mock):
    tensor = mock.zeros(2, "float64")
    for way in (tensor.write, tensor.buffer.write, mock.from_dlpack, lambda values: tensor.write(values, wait=False)):
        with pytest.raises(gpucore.InvalidArgument, match="filled"):
            way(MASKED)
    assert tensor.numpy().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        (np.array([1, 300]), "uint8", "cannot hold 300"),
        (np.array([-1]), "uint64", "cannot hold -1"),
        (np.array([2**31]), "int32", "cannot hold 2147483648"),
        (np.array([2.0**63]), "int64", "cannot hold 9.22"),
        (np.array([1, np.nan]), "int32", "cannot hold nan"),
        ([2**70], "int64", "cannot hold 1180591620717411303424"),
        (np.array([1j]), "float32", "complex"),
    ],
)
def test_a_value_that_the_type_cannot_hold_is_refused(mock, values, dtype, cause):
    with pytest.raises(gpucore.Error, match=cause):
        mock.asarray(values, dtype)


def test_fractions_are_dropped_only_where_an_integer_type_was_asked_for(mock):
    tensor = mock.asarray([1.5, -2.5], "int32")
    with pytest.raises(gpucore.InvalidArgument, match="fractions"):
        tensor.write([0.5, 1])
    assert tensor.numpy().tolist() == [1, -2]
    tensor.write([3.0, 4.0])
    assert tensor.numpy().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        (range(3), None, [0, 1, 2]),
        (np.ma.array([1, 2]), None, [1, 2]),
        ([2**64 - 1, 1], "uint64", [2**64 - 1, 1]),
        ([2**62 + 1, 2.0], "int64", [2**62 + 1, 2]),
        ([Decimal("0.5"), 2], "float32", [0.5, 2]),
        (np.array([1, 2], ">i4"), None, [1, 2]),
        (bytearray(b"ab"), None, [97, 98]),
        ([], "int32", []),
    ],
)
def test_numbers_in_any_holder_arrive_whole(mock, values, dtype, wanted):
    assert mock.asarray(values, dtype).numpy().tolist() == wanted


def test_a_data_frame_gives_its_cells_if_all_are_numbers(mock):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "name": ["3", "4"], "gap": pandas.array([1, None])})
    assert mock.asarray(frame[["a", "b"]], "float32").numpy().tolist() == [[1, 0.5], [2, 1.5]]
    for columns, cause in [(["a", "name"], "a str"), (["b", "gap"], "NAType")]:
        with pytest.raises(gpucore.InvalidArgument, match=cause):
            mock.asarray(frame[columns], "float32")


@pytest.mark.parametrize("size", ["0.9", "1.5B", 0.9, True, "9" * 400, "80%", "-1", "1,5GB", np.array([1, 2]), None])
def test_a_size_that_may_mean_something_else_is_refused(size):
    with pytest.raises(gpucore.InvalidArgument, match="is not a size"):
        parse_size(size)


@pytest.mark.parametrize(("shape", "offset"), [((-2, -2), 0), ((-1,), 0), ((2.5,), 0), ((2,), 4.0)])
def test_a_tensor_on_a_buffer_takes_whole_sizes_only(mock, shape, offset):
    with pytest.raises(gpucore.InvalidArgument):
        gpucore.Tensor(mock.allocate(64), shape, gpucore.dtypes.float32, offset)
