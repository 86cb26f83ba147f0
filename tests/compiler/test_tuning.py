import os
import subprocess
import sys

import numpy as np
import pytest

import gpucore
from gpucore.compiler import cache, tuning

# SKIP makes a variant wrong, and BROKEN keeps it from compiling.
SOURCE = """
#ifndef SKIP
#define SKIP 0
#endif
#if BROKEN
#error not this one
#endif
KERNEL void affine(GLOBAL const float* x, GLOBAL float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n - SKIP) y[i] = 2 * x[i] + 1;
}"""
AFFINE = gpucore.Kernel(SOURCE)
N = 1000


@pytest.fixture(autouse=True)
def no_memory_of_earlier_runs(monkeypatch):
    """Tunings are forgotten between tests, while binaries stay cached."""
    salt = os.urandom(8).hex()
    key = tuning._key
    monkeypatch.setattr(tuning, "_key", lambda *parts: cache.fingerprint(key(*parts), salt))
    monkeypatch.setattr(tuning, "_MAX_ROUNDS", 2)


@pytest.fixture
def args(kernel_device):
    return kernel_device.asarray(np.arange(N, dtype=np.float32)), kernel_device.zeros(N), N


def problems(tuned):
    return [trial.problem for trial in tuned.trials]


def test_it_leaves_the_tensors_alone_and_gives_a_kernel_that_works(kernel_device, args):
    x, y, _ = args
    used = kernel_device.memory().used
    tuned = AFFINE.tune(*args, threads=N)
    assert kernel_device.memory().used == used
    assert not y.numpy().any() and np.array_equal(x.numpy(), np.arange(N))
    assert len(tuned.trials) > 3 and f"affine is fastest with block={tuned.block}" in str(tuned)
    tuned(x, y, N, threads=N)
    assert np.array_equal(y.numpy(), 2 * np.arange(N) + 1)


def test_it_picks_the_least_time_among_those_that_run_and_agree(args, monkeypatch):
    run = tuning._Contest._run
    times = {32: 3, 64: 2, 128: 4}

    def scripted(self, variant):
        run(self, variant)
        return times[variant.block] - variant.constants["SKIP"]

    monkeypatch.setattr(tuning._Contest, "_run", scripted)
    tuned = AFFINE.tune(
        *args,
        threads=N,
        constants={"BROKEN": [1, 0], "SKIP": [0, 1]},
        blocks=lambda constants: [32] if constants["SKIP"] or constants["BROKEN"] else [1 << 20, 32, 64, 128],
    )
    assert (tuned.block, dict(tuned.constants)) == (64, {"BROKEN": 0, "SKIP": 0})
    first, _, too_large, *sound, wrong = problems(tuned)
    assert "COMPILE_FAILED" in first and "is impossible" in too_large and sound == [""] * 3
    assert wrong == "it gives another result in `y`"


@pytest.mark.parametrize("skips", [[0, 1], [1, 0, 0]])
def test_without_a_majority_for_the_first_none_is_picked(args, skips):
    with pytest.raises(gpucore.ValidationFailed, match="too few variants of affine agree"):
        AFFINE.tune(*args, threads=N, constants={"SKIP": skips})


def test_an_output_that_holds_the_result_already_hides_no_skipped_work(args):
    AFFINE(*args, threads=N)
    tuned = AFFINE.tune(*args, threads=N, constants={"SKIP": [0, 0, 1]})
    assert problems(tuned) == ["", "", "it gives another result in `y`"]
    assert args[1].numpy()[-1] == 2 * N - 1


def test_a_variant_that_writes_past_a_slice_is_skipped_and_harms_nothing(kernel_device):
    ones = gpucore.Kernel("KERNEL void ones(GLOBAL int* x) { x[blockIdx.x * blockDim.x + threadIdx.x] = 1; }")
    whole = kernel_device.zeros(256, "int32")
    tuned = ones.tune(whole[1:97], threads=96, blocks=[64, 32])
    assert tuned.block == 32 and problems(tuned)[0]
    assert not whole.numpy().any()


def test_every_run_starts_afresh_on_views_that_overlap_as_the_given_ones(kernel_device):
    append = gpucore.Kernel("""
    KERNEL void append(GLOBAL int* count, GLOBAL int* all) {
        if (blockIdx.x + threadIdx.x == 0) { count[0] += 1; all[all[0] == 6 ? 1 : 2] = 7; }
    }""")
    whole = kernel_device.asarray([5, 0], "int32")
    assert problems(append.tune(whole[:1], whole, threads=1, blocks=[1, 2])) == ["", ""]


def test_sums_in_another_order_agree_and_the_geometry_may_follow_the_variant(kernel_device):
    total = gpucore.Kernel("""
    KERNEL void total(GLOBAL const float* x, GLOBAL float* sum) {
        float own = 0;
        for (int i = 0; i < EACH; i++) own += x[(blockIdx.x * blockDim.x + threadIdx.x) * EACH + i];
        atomicAdd(sum, own);
    }""")
    values = np.random.default_rng(0).random(1024, np.float32)
    x, result = kernel_device.asarray(values), kernel_device.zeros(1)

    def grid(variant):
        return 1024 // variant.block // variant.constants["EACH"]

    tuned = total.tune(x, result, grid=grid, blocks=[32], constants={"EACH": [1, 4]})
    assert problems(tuned) == ["", ""]
    tuned(x, result, grid=grid)
    assert result.numpy()[0] == pytest.approx(values.sum(), rel=1e-5)


def test_the_choice_is_remembered_for_the_same_question_only(args):
    x, y, _ = args
    first = AFFINE.tune(*args, threads=N, blocks=[32, 64])
    with gpucore.profile() as profile:
        second = gpucore.Kernel(SOURCE).tune(*args, threads=N, blocks=[32, 64])
    assert (first.remembered, second.remembered, profile.records) == (False, True, ())
    assert second.trials == first.trials
    assert not AFFINE.tune(*args, threads=N, blocks=[32, 64], again=True).remembered
    assert not AFFINE.tune(*args, threads=N, blocks=[64, 32]).remembered
    assert not AFFINE.tune(x[:500], y[:500], 500, threads=500, blocks=[32, 64]).remembered
    assert not AFFINE.specialize(SKIP=1).tune(*args, threads=N, blocks=[32, 64]).remembered


def test_another_process_remembers_it(kernel_device, tmp_path):
    program = f"""
import gpucore
x = gpucore.pick({kernel_device.id!r}).zeros(64)
tuned = gpucore.Kernel({SOURCE!r}).tune(x, x, 64, threads=64, blocks=[32, 64])
print(tuned.remembered, tuned.block)"""
    env = os.environ | {"GPUCORE_CACHE_DIR": str(tmp_path)}
    first, second = (subprocess.check_output([sys.executable, "-P", "-c", program], env=env).split() for _ in range(2))
    assert (first[0], second[0], first[1]) == (b"False", b"True", second[1])


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({"blocks": 64}, gpucore.InvalidArgument, "takes a list"),
        ({"blocks": []}, gpucore.InvalidArgument, "takes a list"),
        ({"constants": {"SKIP": "01"}}, gpucore.InvalidArgument, "takes a list"),
        ({"constants": {"A": range(100), "B": range(10**9)}}, gpucore.InvalidArgument, "more than 4096"),
        ({"tolerance": float("nan")}, gpucore.InvalidArgument, "tolerance"),
        ({"threads": None, "grid": 4}, gpucore.InvalidArgument, "nothing to tune"),
        ({"constants": {"BROKEN": [1]}}, gpucore.CompileFailed, "no variant of affine runs"),
    ],
)
def test_a_bad_request_is_named(args, settings, error, text):
    with pytest.raises(error, match=text):
        AFFINE.tune(*args, **{"threads": N} | settings)
