"""The device, whose handles are torch tensors of bytes, and the way from gpucore's tensors to torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import gpucore
from gpucore import ops
from gpucore.plugin import Array, Device


class TorchDevice(Device):
    def raw_allocate(self, nbytes: int) -> torch.Tensor:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.name)
        except RuntimeError as error:  # which is how torch runs out of memory
            raise MemoryError(str(error)) from error

    def raw_release(self, handle: torch.Tensor) -> None:
        """torch frees the memory when gpucore drops the handle."""

    def raw_write(self, handle: torch.Tensor, offset: int, data: Array) -> None:
        handle[offset : offset + data.size] = torch.tensor(data)

    def raw_read(self, handle: torch.Tensor, offset: int, out: Array) -> None:
        out[:] = handle[offset : offset + out.size].cpu().numpy()

    def raw_copy(
        self, target: torch.Tensor, target_offset: int, source: torch.Tensor, source_offset: int, nbytes: int
    ) -> None:
        target[target_offset : target_offset + nbytes] = source[source_offset : source_offset + nbytes]

    def raw_free_memory(self) -> None:
        """None leaves gpucore to count for itself."""

    def raw_synchronize(self) -> None:
        torch.get_device_module(self.name).synchronize()


def view(tensor: gpucore.Tensor) -> torch.Tensor:
    """The same memory, as a torch tensor. `buffer.handle` is what `raw_allocate` returned."""
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.size:  # an empty buffer has no handle
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device.name)
    stored = tensor.buffer.handle[tensor.offset : tensor.offset + tensor.nbytes]
    return stored.view(dtype).reshape(tensor.shape)


def matrix(weight: ops.Weight) -> torch.Tensor:
    """This backend does not implement `prepare`, so a weight's only part is the tensor that it was made from."""
    return view(weight.parts[0])


def implements(op: ops.Op, when: Callable[[ops.Call], object] | None = None) -> Callable[[Any], Any]:
    """Registers a function that takes the op's arguments, and returns its result or results as torch tensors."""

    def register(compute: Callable[..., Any]) -> Any:
        @functools.wraps(compute)
        def run(*args: Any, out: Any, **kwargs: Any) -> None:
            outs = out if isinstance(out, tuple) else (out,)

            def step() -> None:
                results = compute(*args, **kwargs)
                for target, result in zip(outs, results if isinstance(out, tuple) else (results,), strict=True):
                    view(target).copy_(result)

            # Work is submitted, not just done, so that a graph can record it and run it again.
            outs[0].device.submit(step, *outs)

        return op.implement(backend="torch", when=when)(run)

    return register
