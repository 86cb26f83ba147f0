"""Whatever its tensors hold, no op leaves them. The ops' examples hold the cases that have a defined result."""

import itertools

import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.ops.dispatch.launching import sample
from support.wild import WITH_EXAMPLES, run_on_extremes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_extreme_values_stay_in_bounds(device, name):
    run_on_extremes(device, name, count=100 if device.info.kind != "cpu" else 8)


def test_an_id_of_no_row_gives_nan(device):
    weight = ops.prepare(device.asarray(np.arange(96, dtype=np.float32).reshape(3, 32)))
    rows = ops.lookup(device.asarray([10**9, 2, -1, 3], "int32"), weight).numpy()
    np.testing.assert_array_equal(rows[:, 0], [np.nan, 64, np.nan, np.nan])


def test_a_token_that_its_table_has_no_place_for_is_padding(device):
    cache = ops.KVCache(*(device.zeros((2, 1, ops.PAGE, 64), "float16") for _ in "kv"))
    batch = ops.Batch(device.asarray([0, 10**9], "int32"), device.asarray([[10**9], [0]], "int32"))
    qkv, rope = device.asarray(np.ones((2, 192), np.float32)), ops.Rope(device.zeros(32))
    np.testing.assert_allclose(ops.attention(qkv, cache, batch, rope, scale=1).numpy()[:, 0], [1, 0], rtol=1e-3)
    assert cache.values.numpy().sum((1, 2, 3)).tolist() == [0, 64]


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_a_float_that_does_not_fit_becomes_the_nearest_integer(device, dtype):
    got, limits = ops.cast(device.asarray([np.nan, 1e30, -np.inf, 7.9], "float32"), dtype).numpy(), np.iinfo(dtype)
    assert got.tolist() == [0, limits.max, limits.min, 7]


@pytest.mark.parametrize(("tokens", "dtype"), [(1, dtypes.float32), (30, dtypes.float32), (3, dtypes.float16)], ids=str)
def test_linear_heeds_every_keyword_beside_every_other(device, tokens, dtype):
    if device.info.kind == "cpu" and tokens > 1:
        pytest.skip("only a GPU has other kernels for these")
    rng = np.random.default_rng(0)
    weights = tuple(ops.Weight.sample(rng, (32, 64), dtypes.float16, dtype) for _ in range(2))
    examples = []
    for gated, centered in itertools.product([False, True], repeat=2):
        settings = {
            "norm": ops.Norm.sample(rng, 64, centered),
            "bias": sample(rng, (64 if gated else 32,)),
            "activation": "silu",
            "branch_norm": ops.Norm.sample(rng, 32, centered),
            "residual": sample(rng, (tokens, 32), dtype),
            "post_norm": ops.Norm.sample(rng, 32, centered),
        }
        x = sample(rng, (tokens, 64), dtype)
        examples += [
            ops.Example(x, weights[: 1 + gated], gated=gated, **dict(pair))
            for pair in itertools.combinations(settings.items(), 2)
        ]
    report = ops.linear.check(device, examples)
    assert report, report


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x, ids: ops.prepare(x, "int8"), "activations is int8"),
        (lambda x, ids: ops.lookup(ids, ops.Weight(ops.PLAIN, x.dtype, (9, 4), (x,))), r"must be \[9, 4\]"),
        (lambda x, ids: ops.linear(x, (ops.Weight(ops.PLAIN, dtypes.float16, x.shape, (x,)),)), "must be float16"),
        (lambda x, ids: ops.linear(x, (ops.prepare(x),), norm=x[:0]), "norm must be a Norm"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(device, call, text):
    with pytest.raises(gpucore.Error, match=text):
        call(device.zeros((4, 4)), device.zeros(1, "int32"))
