"""The part of the library that needs gpucore: one op, with NumPy as its definition and a kernel as its fast form."""

from collections.abc import Iterator

import numpy as np

import gpucore
from fast_blur import blur_in_numpy
from gpucore import Feature, Tensor, dtypes, ops

kernel = gpucore.Kernel("""
KERNEL void box_blur(const float* image, int height, int width, int radius, float* out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    float sum = 0;
    for (int row = y - radius; row <= y + radius; row++)
        for (int column = x - radius; column <= x + radius; column++)
            sum += image[min(max(row, 0), height - 1) * width + min(max(column, 0), width - 1)];
    out[y * width + x] = sum / ((2 * radius + 1) * (2 * radius + 1));
}""")


def _result(image: Tensor, radius: int) -> ops.Spec:
    ops.expect("image", image, (None, None), dtypes.float32)
    return ops.Spec(image.shape, image.dtype)


def _examples(rng: np.random.Generator) -> Iterator[ops.Example]:
    yield ops.Example(rng.random((37, 45), np.float32), 2)  # not a whole number of blocks
    yield ops.Example(rng.random((1, 3), np.float32), 4)  # smaller than the square


box_blur = ops.Op("box_blur", blur_in_numpy, _result, examples=_examples)


@box_blur.implement(features=[Feature.KERNELS])
def by_kernel(image: Tensor, radius: int, out: Tensor) -> None:
    height, width = image.shape
    kernel(image, height, width, radius, out, threads=(width, height), block=(32, 8))


def blur_on(device: str, image: np.ndarray, radius: int) -> np.ndarray:
    return box_blur(gpucore.pick(device).asarray(image), radius).numpy()
