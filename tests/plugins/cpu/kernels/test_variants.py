"""Speed rests on lanes touching neighbouring elements, which the choice of variant and the strides decide."""

import pytest

from gpucore.compiler.language.front import Translation
from gpucore_cpu.kernels import building, survey
from gpucore_cpu.kernels.variants import variants_for
from gpucore_cpu.native import current_form

POSITION = "int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;"


@pytest.mark.parametrize(
    ("body", "block", "scalar", "transposed"),
    [
        ("for (int k = i; k < n; k += blockDim.x * gridDim.x) out[k] = x[k];", (256, 1, 1), False, False),
        ("int k; if (i < n) for (k = 0; k < n; k++) out[i] += x[k * n + i];", (100, 1, 1), False, False),
        ("out[i] = x[i / n * n + min(i % n + 1, n - 1)];", (256, 1, 1), False, False),
        ("out[i] = x[at[i / n] * n + i % n];", (256, 1, 1), False, False),
        ("out[threadIdx.x / 8 * n + threadIdx.x % 8] = 1;", (64, 1, 1), False, False),
        ("out[i * n + j] = x[i * n + j];", (16, 16, 1), False, True),
        ("for (int k = at[i]; k < at[i + 1]; k++) out[at[k]] = x[k] * x[at[k]];", (256, 1, 1), True, False),
    ],
)
def test_common_patterns_need_no_gather(body, block, scalar, transposed):
    source = f"__global__ void f(const float* x, const int* at, float* out, int n) {{ {POSITION} {body} }}"
    (kernel,) = Translation(source).module().kernels
    traits = survey.traits(kernel, checked=False)
    built = building.build(kernel, traits, variants_for(traits, block), current_form())
    assert (built.scatters, built.variant.width == 1, built.variant.transposed) == (False, scalar, transposed)
