"""Loading weights onto a GPU from a file that is in memory."""

import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import Row, seconds

from gpucore.formats import load_weights, safetensors

SHAPE, COUNT = (4096, 4096), 128
TMPFS = Path("/dev/shm")  # the page cache, without the wait for a disk to take 4 GiB


def rows(device, peers):
    if device.backend != "cuda":
        return
    values = np.random.default_rng(0).standard_normal(SHAPE[0] * (SHAPE[1] + COUNT), np.float32).astype(np.float16)
    values = values.reshape(-1, SHAPE[1])
    tensors = {f"t{index}": values[index : index + SHAPE[0]] for index in range(COUNT)}
    with tempfile.TemporaryDirectory(dir=TMPFS if TMPFS.is_dir() else None) as folder:
        safetensors.write(path := Path(folder, "model.safetensors"), tensors)
        ours = seconds(lambda: load_weights(path, device), rounds=5)
        weights = load_weights(path, device)
        for name in list(tensors)[::9]:
            assert np.array_equal(weights[name].numpy().view(np.uint16), tensors[name].view(np.uint16))
        gigabytes, theirs = weights.nbytes / 1e9, None
        if peers:
            load, finish = import_module("safetensors.torch").load_file, import_module("torch").cuda.synchronize
            theirs = gigabytes / seconds(lambda: load(path, device="cuda"), rounds=2, finish=finish)
    yield Row("Load 4 GiB of safetensors, in page cache", "GB/s", gigabytes / ours, 30, "safetensors", theirs)
