import math

import numpy as np
import pytest

# The most that CUDA's results differ from the nearest float32 and float64, in units of the last place.
ULPS = {
    "exp": (2, 1), "exp2": (2, 1), "expm1": (1, 1), "log": (1, 1), "log2": (1, 1), "log10": (2, 2), "log1p": (1, 1),
    "sin": (2, 2), "cos": (2, 2), "tan": (4, 2), "asin": (2, 2), "acos": (2, 2), "atan": (2, 2), "atan2": (3, 2),
    "sinh": (3, 2), "cosh": (2, 1), "tanh": (2, 1), "asinh": (3, 3), "acosh": (4, 3), "atanh": (3, 2), "erf": (2, 2),
    "erfc": (4, 5), "pow": (4, 2), "hypot": (3, 2), "fmod": (0, 0), "sqrt": (0, 0), "floor": (0, 0), "rint": (0, 0),
}  # fmt: skip
BINARY = {"atan2", "pow", "hypot", "fmod"}


def exact(name, *arguments):
    if name.startswith("erf"):
        return np.vectorize(getattr(math, name))(*arguments)
    if name == "sqrt":  # it is rounded correctly already, which rounding twice would spoil
        return np.sqrt(*arguments)
    return getattr(np, name)(*(each.astype(np.longdouble) for each in arguments))


def samples(dtype, seed, spread):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    edges = np.array([0, 1, 2, 0.5, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
    ranges = [rng.uniform(-limit, limit, 2000) for limit in (1, 5, 110, 800, 1e6)]
    any_bits = rng.integers(0, 256, 2000 * info.bits // 8, np.uint8).view(dtype)
    return np.concatenate([spread(np.concatenate([edges, -edges]), 20), *ranges, any_bits], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_as_exact_as_cudas(run, form, dtype):
    double = dtype == np.float64
    if double and np.finfo(np.longdouble).bits == 64:
        pytest.skip("needs a float wider than float64")
    calls = [f"{name}{'' if double else 'f'}(x[i]{', y[i]' * (name in BINARY)})" for name in ULPS]
    source = f"""__global__ void every(const T* x, const T* y, T* out, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        {" ".join(f"out[{row} * n + i] = {call};" for row, call in enumerate(calls))}
    }}"""
    x, y = samples(dtype, 0, np.repeat), samples(dtype, 1, np.tile)
    out = np.zeros((len(ULPS), len(x)), dtype)
    *_, out = run(source, x, y, out, len(x), threads=len(x), constants={"T": dtype})
    for (name, limits), got in zip(ULPS.items(), out, strict=True):
        with np.errstate(all="ignore"):
            wanted = exact(name, *(x, y)[: 1 + (name in BINARY)]).astype(dtype)
        integer = f"i{x.itemsize}"
        apart = np.abs((got.view(integer) - wanted.view(integer)).astype(float))
        apart[np.isnan(got) & np.isnan(wanted)] = 0
        worst = apart.argmax()
        assert apart[worst] <= limits[double], f"{name}({x[worst]}, {y[worst]}) is {got[worst]}, not {wanted[worst]}"
