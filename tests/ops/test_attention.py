import numpy as np
import pytest

import gpucore
from gpucore import InvalidArgument, ShapeMismatch, ops
from gpucore.ops import PAGE, AttentionExtras, Temperature
from gpucore.ops.transformer import kv_cache

cpu = gpucore.pick("cpu")


def attend(heads=6, rope=None, cache=None, **options):
    """One token, with so many heads in its row, over two KV heads of 8."""
    cache = cache or ops.KVCache(*(cpu.zeros((1, 2, PAGE, 8), "float16") for _ in range(2)))
    batch = ops.Batch(cpu.zeros(1, "int32"), cpu.zeros((1, 1), "int32"))
    return ops.attention.bind((cpu.zeros((1, 8 * heads)), cache, batch, rope), {"scale": 1.0, **options})[2]


@pytest.mark.parametrize(
    ("extras", "heads"), [({}, 4), ({"parts": "qk"}, 6), ({"parts": "q"}, 8), ({"gated": True}, 2)]
)
def test_the_extras_say_how_many_heads_of_a_row_are_queries(extras, heads):
    assert attend(8, extras=AttentionExtras(**extras)).shape == (1, 8 * heads)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"extras": {"gated": True}}, InvalidArgument, "must be an AttentionExtras"),
        ({"extras": AttentionExtras(parts="kv")}, InvalidArgument, "extras.parts"),
        ({"extras": AttentionExtras(gated=True)}, ShapeMismatch, "48 wide"),
        ({"extras": AttentionExtras(parts="q", v_norm_epsilon=1e-6)}, InvalidArgument, "only queries"),
        ({"extras": AttentionExtras(sinks=cpu.zeros(3))}, ShapeMismatch, "extras.sinks"),
        ({"extras": AttentionExtras(temperature=Temperature(0.1, 0))}, InvalidArgument, "period"),
        ({"rope": ops.Rope(cpu.zeros(5))}, ShapeMismatch, "1 to 4 pairs"),
        ({"rope": cpu.zeros(4)}, InvalidArgument, "must be a Rope"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        attend(**options)


def test_an_implementation_that_names_no_extension_is_offered_only_the_released_calls():
    def used(**options):
        cache = ops.KVCache(cpu.zeros((1, 2, PAGE, 8), "float16"), None)
        call = ops.Call(**{"cache": cache, "rope": ops.Rope(np.ones(4)), "extras": None} | options)
        return [name for name, uses in ops.attention.extensions.items() if uses(call)]

    assert used() == used(extras=AttentionExtras()) == []
    assert used(rope=None) == used(rope=ops.Rope(np.ones(3))) == ["partial_rope"]
    assert used(extras=AttentionExtras(sinks=cpu.zeros(2))) == ["extras"]
    assert used(cache=ops.KVCache(cpu.zeros((1, 2, PAGE, 8), "int8"), None, cpu.zeros(2))) == ["int8_cache"]


@pytest.mark.parametrize(
    ("dtype", "scales", "message"),
    [("int8", None, "must be float16"), ("float16", 2, "must be int8"), ("int8", 1, "cache.scales has shape")],
)
def test_an_int8_cache_and_no_other_has_scales(dtype, scales, message):
    heads = cpu.zeros((1, 2, PAGE, 8), dtype)
    with pytest.raises(gpucore.Error, match=message):
        attend(cache=ops.KVCache(heads, heads, scales and cpu.zeros((1, 2, PAGE, scales))))


@pytest.mark.parametrize("size", [128, 96])
def test_an_outlier_channel_of_the_keys_leaves_the_others_their_precision(size):
    keys, values = np.random.default_rng(0).standard_normal((2, PAGE, 1, size), np.float32)
    keys[..., 5] += 100
    cache = ops.KVCache(*np.zeros((2, 1, 1, PAGE, size), np.int8), np.zeros((1, 1, PAGE, 2), np.float32))
    slots = np.zeros(PAGE, int), np.arange(PAGE)
    kv_cache.write(cache, *slots, keys, values)
    key_error, value_error = np.std(np.subtract(kv_cache.read(cache, *slots), (keys, values)), axis=(1, 2, 3))
    assert key_error < 0.05 and value_error < 0.01  # a step of 100 / 127 would err by 0.23
