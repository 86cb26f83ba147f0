"""A library that needs only NumPy, and uses a GPU if gpucore is installed and finds one."""

from importlib.util import find_spec

import numpy as np


def blur(image: np.ndarray, radius: int = 1, device: str | None = None) -> np.ndarray:
    """The mean of the square round each pixel, with the image's edges repeated.

    `device` names one of gpucore's, such as "cuda:1". By default it is the best GPU, and with none NumPy does the work.
    """
    image = np.asarray(image, np.float32)
    if device := device or _best_gpu():
        from fast_blur.kernels import blur_on

        return blur_on(device, image, radius)
    return blur_in_numpy(image, radius)


def blur_in_numpy(image: np.ndarray, radius: int) -> np.ndarray:
    side = 2 * radius + 1
    squares = np.lib.stride_tricks.sliding_window_view(np.pad(image, radius, mode="edge"), (side, side))
    return squares.mean(axis=(2, 3))


def _best_gpu() -> str | None:
    if find_spec("gpucore") is None:
        return None
    import gpucore

    # Listing opens no device, so a program that ends up in NumPy is still safe to fork.
    gpus = (info for info in gpucore.devices() if info.kind != "cpu" and "kernels" in info.features)
    return next((info.id for info in gpus), None)
