"""A backend over torch, for a device whose memory the host cannot see. It runs search and embeddings.

    pip install ./docs/examples/torch_backend pytest
    pytest --pyargs gpucore.testing --backend torch

Every program that picks a device imports this module, so torch itself is imported only where it is needed.
"""

import os
from typing import TYPE_CHECKING

import psutil

from gpucore.plugin import Backend, Device, DeviceInfo, hookimpl

if TYPE_CHECKING:
    from gpucore.ops import OpTable


class TorchBackend(Backend):
    name = "torch"
    api_version = 1
    environment = ("GPUCORE_TORCH_DEVICE",)

    def probe(self) -> list[DeviceInfo]:
        # The name is one of torch's, such as "cpu" or "mps". A real driver would report the device's own memory.
        name = os.environ.get("GPUCORE_TORCH_DEVICE", "cpu")
        kind = "cpu" if name == "cpu" else "integrated"
        # It claims no feature: not HOST_VIEW, which would run ops in NumPy, nor KERNELS, which would compile them.
        return [DeviceInfo(backend=self.name, name=name, kind=kind, memory=psutil.virtual_memory().total)]

    def open(self, info: DeviceInfo) -> Device:
        from gpucore_torch.device import TorchDevice

        return TorchDevice(info)


@hookimpl
def gpucore_backend() -> Backend:
    return TorchBackend()


@hookimpl
def gpucore_register_ops(ops: "OpTable") -> None:
    ops.provide("gpucore_torch.search", "torch", "add", "multiply", "cast", "lookup")
    ops.provide("gpucore_torch.search", "torch", "admit_rows", "similarity", "topk", "merge_topk")
    ops.provide("gpucore_torch.embeddings", "torch", "embedding_sum", "encoder_attention", "linear", "norm", "pool")
