import collections

import numpy as np
import pytest

import gpucore
from gpucore import dtypes, ops
from gpucore.ops.dispatch.launching import sample

cpu = gpucore.pick("cpu")


@pytest.fixture
def negate():
    examples = [ops.Example(np.arange(5, dtype=np.float32))]
    return ops.Op("negate", lambda x: -x, lambda x: ops.Spec(x.shape, x.dtype), examples=lambda rng: examples)


def writing(value):
    def run(x, out):
        out.device.submit(lambda: out.view().fill(value), out)

    run.__qualname__ = f"writes_{value}"
    return run


def test_the_best_implementation_that_fits_runs_and_the_rest_say_why(negate):
    x = cpu.asarray(np.ones(4, np.float32))
    assert negate(x).numpy()[0] == -1
    negate.implement(backend="cpu", when=lambda call: call.x.size == 4)(writing(1))
    negate.implement()(writing(2))
    negate.implement(backend="cuda")(writing(3))
    negate.implement(backend="cpu", features=["tensor_cores"])(writing(4))
    negate.implement(backend="cpu", min_level=(9, 0))(writing(5))
    assert [negate(x).numpy()[0], negate(x[1:]).numpy()[0]] == [1, 2]
    reasons = str(negate.explain(x[1:]))
    for line in ["runs", "1 does not serve", "3 is for the cuda", "4 needs tensor_cores", "5 needs level 9.0", "lower"]:
        assert line in reasons


@pytest.mark.parametrize("planned", [False, True])
def test_an_implementation_from_before_an_extension_serves_only_the_calls_without_it(planned):
    extensions = {"offset": lambda call: call.offset}
    op = ops.Op(
        "shift", lambda x, *, offset=0: x + offset, lambda x, offset: ops.Spec(x.shape, x.dtype), extensions=extensions
    )
    op.implement(planned=planned)((lambda call: writing(7)) if planned else writing(7))
    x = cpu.zeros(1)
    assert [op(x).numpy()[0], op(x, offset=0).numpy()[0], op(x, offset=2).numpy()[0]] == [7, 7, 2]
    assert "does not support offset" in str(op.explain(x, offset=2))

    op.implement(supports=["offset"])(lambda x, offset, out: writing(10 * offset)(x, out))
    assert op(x, offset=2).numpy()[0] == 20
    with pytest.raises(gpucore.InvalidArgument, match="offset"):
        op.implement(supports=["ofset"])


def test_an_op_never_falls_back_to_the_host(negate, driver_device):
    with pytest.raises(gpucore.FeatureNotSupported, match="NumPy definition needs host_view"):
        negate(driver_device.zeros(4))
    assert [outcome.status for outcome in negate.check(driver_device).outcomes] == ["unsupported"]


def overrun(x, out):
    out.write(-x.numpy())
    out.buffer.write(b"\0", out.offset + out.nbytes)


def clobber(x, out):
    out.write(-x.numpy())
    x.fill_bytes(0)


@pytest.mark.parametrize(
    ("run", "fault"),
    [
        (lambda x, out: out.write(-x.numpy() * 1.001), "differs in 4 of 5"),
        (lambda x, out: out[1:].write(-x.numpy()[1:]), "nan"),
        (overrun, "wrote outside"),
        (clobber, "argument"),
    ],
)
def test_check_finds_what_is_wrong(negate, run, fault):
    assert negate.check(cpu)
    negate.implement()(run)
    assert not (report := negate.check(cpu))
    assert fault in str(report)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ops.add(x), gpucore.InvalidArgument, r"add\(a, b\).*'b'"),
        (lambda x: ops.add(x, x.numpy()), gpucore.InvalidArgument, "b is a NumPy array"),
        (lambda x: ops.add(1, 2), gpucore.InvalidArgument, "no argument is a Tensor"),
        (lambda x: ops.add(x, x.reshape(-1)), gpucore.ShapeMismatch, r"\(16,\)"),
        (lambda x: ops.add(x, x.reinterpret("int32", x.shape)), gpucore.DtypeMismatch, "b is int32"),
        (lambda x: ops.add(x.reinterpret("int8"), 300), gpucore.DtypeMismatch, "cannot hold b = 300"),
        (lambda x: ops.add(x, 10**400), gpucore.InvalidArgument, "too large for any float"),
        (lambda x: ops.add(x, 1, out=x[1:]), gpucore.ShapeMismatch, "out has shape"),
        (lambda x: ops.add(x[1:], 1, out=x[:3]), gpucore.InvalidArgument, "out overlaps a"),
        (lambda x: ops.matmul(x, x, out=x), gpucore.InvalidArgument, "out overlaps a"),
        (lambda x: ops.matmul(x, x[1:]), gpucore.ShapeMismatch, r"\[3, 4\], but must be \[4, any\]"),
        (lambda x: ops.sum(x, axis=2), gpucore.InvalidArgument, "axis cannot be 2"),
        (lambda x: ops.sum(x, axis=True), gpucore.InvalidArgument, "axis cannot be True"),
        (lambda x: ops.norm(x, x[0]), gpucore.InvalidArgument, "must be a Norm"),
        (lambda x: ops.cast(x, "q4_0"), gpucore.DtypeMismatch, "quantise"),
    ],
)
def test_a_bad_call_names_its_fault_and_changes_nothing(device, call, error, text):
    x = device.asarray(np.ones((4, 4), np.float32))
    with pytest.raises(error, match=text):
        call(x)
    assert (x.numpy() == 1).all()


def test_freed_and_foreign_tensors_are_refused_even_once_a_call_is_known(device, kernel_device):
    a, b = device.zeros(4), device.zeros(4)
    ops.add(a, b)
    b.free()
    with pytest.raises(gpucore.InvalidBuffer, match="freed"):
        ops.add(a, b)
    if device is not kernel_device:
        with pytest.raises(gpucore.InvalidBuffer, match="b is on"):
            ops.add(a, kernel_device.zeros(4))


def test_a_plugins_op_cannot_take_a_name_in_use():
    with pytest.raises(gpucore.InvalidArgument, match="already defines"):
        ops.Op("add", lambda x: x, lambda x: None)


@pytest.mark.parametrize("dtype", [dtypes.float64, dtypes.bfloat16, dtypes.uint8, dtypes.int64], ids=str)
def test_the_everyday_ops_serve_other_types(device, dtype):
    rng = np.random.default_rng(0)
    x, row = sample(rng, (5, 70), dtype), sample(rng, (70,), dtype)
    assert ops.multiply.check(device, [ops.Example(x, row), ops.Example(x, 3)])
    assert ops.sum.check(device, [ops.Example(x, axis=1)])
    assert ops.cast.check(device, [ops.Example(x, dtypes.bool_)])
    if dtype.floating:
        assert ops.matmul.check(device, [ops.Example(row, sample(rng, (70, 3), dtype))])


@pytest.mark.parametrize("width", [1, 8, 9, 33, 130, 2048, 2049, 4097, 16385])
def test_rows_of_any_width_are_reduced(device, width):
    rows = np.random.default_rng(width).uniform(size=(7, width)).astype(np.float32)
    assert ops.sum.check(device, [ops.Example(rows, axis=1)])
    assert ops.softmax.check(device, [ops.Example(9 * rows)])


def test_a_long_sum_does_not_drift(device):
    x = device.asarray(np.full((1 << 20, 2), 0.1, np.float32))
    np.testing.assert_allclose(ops.sum(x, axis=0).numpy(), 0.1 * (1 << 20), 1e-5)


def test_a_result_may_depend_on_a_float():
    def result(x, share):
        if not 0 <= share <= 1:
            raise gpucore.InvalidArgument("share is 0 to 1")
        return ops.Spec(int(x.size * share), x.dtype)

    head, x = ops.Op("head", lambda x, share: x[: int(x.size * share)], result), cpu.zeros(8)
    assert [head(x, 0.25).shape, head(x, 0.5).shape] == [(2,), (4,)]
    with pytest.raises(gpucore.InvalidArgument, match="0 to 1"):
        head(x, 1.5)


def test_out_may_not_overlap_a_tensor_in_a_list():
    flip = ops.Op("flip", lambda xs: xs[0][::-1], lambda xs: ops.Spec(xs[0].shape, xs[0].dtype))
    with pytest.raises(gpucore.InvalidArgument, match="out overlaps xs"):
        flip([x := cpu.zeros(4)], out=x)


def test_out_may_not_overlap_a_tensor_in_a_record_or_given_by_name(device):
    x, out = device.zeros((4, 4)), device.zeros((4, 4))
    with pytest.raises(gpucore.InvalidArgument, match="out overlaps norm"):
        ops.norm(x, ops.Norm(out[0]), out=out)
    with pytest.raises(gpucore.InvalidArgument, match="out overlaps b"):
        ops.matmul(x, b=out, out=out)


def test_a_plan_is_made_once_and_gets_arguments_in_order_however_they_are_given():
    affine, made = ops.Op("affine", lambda x, a, b=5: a * x + b, lambda x, a, b: ops.Spec(x.shape, x.dtype)), []

    @affine.implement(planned=True)
    def plan(call):
        made.append(call.a)
        return lambda x, a, b, out: out.write(a * x.numpy() + b)

    for value in (1, 7):
        x = cpu.asarray([value], "float32")
        results = affine(x, 2, 5), affine(x, 2), affine(x, a=2, b=5), affine(x, b=5, a=2), affine(a=2, x=x)
        assert [each.numpy()[0] for each in results] == [2 * value + 5] * 5
    assert len(made) == 5
    assert affine.check(cpu, [ops.Example(np.float32([3]), b=1, a=2)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: ops.add(x, y),
        lambda x, y: ops.multiply(b=y[0], a=x),
        lambda x, y: ops.multiply(x, float(y.numpy()[0, 0])),
        lambda x, y: ops.cast(x, dtype="float16"),
        lambda x, y: ops.softmax(x),
        lambda x, y: ops.sum(x),
        lambda x, y: ops.matmul(x, y),
    ],
)
def test_a_known_call_takes_new_tensors_and_keeps_no_old_ones(device, used, call):
    values = np.random.default_rng(0).standard_normal((2, 71, 71), np.float32)
    call(first := device.zeros((71, 71)), first)
    del first
    assert not used()
    got, wanted = (call(*map(place.asarray, values)).numpy() for place in (device, cpu))
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_number_beyond_float32_gives_infinity(device):
    x = device.asarray([1, -1], "float32")
    assert ops.multiply(x, 1e300).numpy().tolist() == ops.multiply(x, 10**50).numpy().tolist() == [np.inf, -np.inf]


@pytest.mark.filterwarnings("error")
def test_a_narrow_number_is_taken_quietly(device):
    assert ops.add(device.zeros(1), np.float16(2)).numpy() == 2


def test_a_definition_with_out_gives_every_result():
    def both(x, out=None):
        return x + 1, x + 2

    x = cpu.zeros(1)
    pair = ops.Op("pair", both, lambda x: (ops.Spec(1, "float32"),) * 2)(x)
    heedless = ops.Op("heedless", lambda x, out=None: x + 3, lambda x: ops.Spec(1, "float32"))(x)
    assert [each.numpy()[0] for each in (*pair, heedless)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("definition", "result", "settings", "text"),
    [
        (np.tanh, None, {}, "names each parameter"),
        (lambda *xs: xs[0], None, {}, "as a tuple"),
        (lambda values: values, None, {"in_place": "value"}, "did you mean 'values'"),
        (lambda x: x, lambda x: (x.shape, x.dtype), {}, "must give a Spec"),
        (lambda x: x[0], lambda x: ops.Spec(x.shape, x.dtype), {}, r"gave shape \(4,\)"),
    ],
)
def test_a_badly_defined_op_says_why(definition, result, settings, text):
    with pytest.raises(gpucore.Error, match=text):
        ops.Op("bad", definition, result, **settings)(cpu.zeros((4, 4)))


def test_a_definition_gets_named_tuples_and_may_change_a_bfloat16_argument():
    def step(x, state):
        state.total[...] += x * state.rate
        return x

    state = collections.namedtuple("State", "total rate")(cpu.zeros(2, "bfloat16"), 0.5)
    ops.Op("step", step, lambda x, state: ops.Spec(x.shape, x.dtype))(cpu.asarray([2, 6], "float32"), state)
    assert state.total.numpy().tolist() == [1, 3]


def test_results_may_not_overlap_each_other():
    signs, both = ops.Op("signs", lambda x: (x, -x), lambda x: (ops.Spec(2, x.dtype),) * 2), cpu.zeros(4)
    x = cpu.asarray([1, 2], "float32")
    signs(x, out=(both[:2], both[2:]))
    with pytest.raises(gpucore.InvalidArgument, match="overlaps another out"):
        signs(x, out=(both[:2], both[1:3]))
    assert both.numpy().tolist() == [1, 2, -1, -2]


def test_an_example_is_unsupported_only_if_nothing_serves_it(negate):
    @negate.implement()
    def declines(x, out):
        raise gpucore.FeatureNotSupported("not this layout")

    assert [outcome.status for outcome in negate.check("cpu").outcomes] == ["passed", "untried"]
    assert not negate.check("cpu")


def negates(x, out):
    out.write(-x.numpy())


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        ({"backend": "cuda"}, "is for the cuda backend"),
        ({"features": ["tensor_cores"]}, "needs tensor_cores"),
        ({"when": lambda call: call.x.size > 5}, "serves no example"),
    ],
)
def test_check_is_never_true_for_an_implementation_that_did_not_run(negate, gate, reason):
    negate.implement(**gate)(negates)
    assert not (report := negate.check(cpu))
    assert f"negates {reason}" in str(report)
    negate.implement()(negates)  # one for another device is no longer in the way, unlike one for this
    assert bool(negate.check(cpu)) == ("when" not in gate)


def test_check_is_false_for_a_kernel_that_does_not_compile(negate, device):
    kernel = gpucore.Kernel("KERNEL void negate(GLOBAL const float* x, GLOBAL float* out) { out[0] = -y[0]; }")
    negate.implement(features=["kernels"])(lambda x, out: kernel(x, out, threads=1))
    assert not negate.check(device)


@pytest.mark.parametrize("planned", [False, True])
def test_check_names_a_bad_read_that_leaves_the_result_right(negate, device, planned):
    kernel = gpucore.Kernel("""KERNEL void negate(const float* x, float* out) {
        out[threadIdx.x] = x[threadIdx.x + 1000000000] == 1234.5f ? 0 : -x[threadIdx.x];
    }""")
    if planned:
        negate.portable(planned=True)(lambda call: kernel.planned(call.device, grid=1, block=5))
    else:
        negate.portable()(lambda x, out: kernel(x, out, grid=1, block=5))
    assert not (report := negate.check(device))
    assert "line 2" in str(report)


def test_nan_passes_where_the_definition_has_it_but_only_if_it_was_written(negate):
    examples = [ops.Example(np.float32([np.nan, 1]))]
    negate.implement()(negates)
    assert negate.check(cpu, examples)
    negate.implement()(lambda x, out: out[1:].write(-x.numpy()[1:]))
    assert negate.check(cpu, examples).having("failed")


def test_where_numpy_runs_it_gives_way_only_to_what_is_faster(negate):
    negate.implement(beats_numpy=lambda call: call.x.size > 2)(writing(7))
    x = cpu.asarray(np.ones(4, np.float32))
    assert [negate(x).numpy()[0], negate(x[:2]).numpy()[0]] == [7, -1]
    assert "NumPy is faster" in str(negate.explain(x[:2]))
    assert negate.check(cpu, [ops.Example(np.ones(2, np.float32))]).having("failed")


def test_a_processor_keeps_blas_and_compiles_nothing_for_tiny_arrays():
    tiny, large = cpu.zeros((4, 4)), cpu.zeros((512, 512))
    for choice in ops.add.explain(tiny, tiny), ops.sum.explain(tiny), ops.matmul.explain(large, large):
        assert choice.chosen.name == "NumPy definition"
    assert ops.topk.explain(cpu.zeros((512, 512), "float16"), 3).chosen.name.startswith("gpucore.ops.")


def test_an_assignment_to_an_op_or_its_records_raises(negate):
    example = ops.Example(typed := ops.Typed(np.ones(2), "float32"))
    for target, name in [(negate, "definition"), (negate, "priority"), (ops.table, "add_op"), (typed, "dtype")]:
        with pytest.raises(AttributeError, match=name):
            setattr(target, name, None)
    with pytest.raises(AttributeError, match="tolerance"):
        example.tolerance = 1
    assert isinstance(negate.implementations(cpu), tuple)
