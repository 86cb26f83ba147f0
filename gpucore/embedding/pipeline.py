"""An embedding model on a device: the encoder, then pooling and the steps that follow it."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import DType
from gpucore.core.errors import ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.embedding import jobs
from gpucore.embedding.description import Dense, Description
from gpucore.models.blocks import Pooler, Scratch
from gpucore.models.checkpoint import FileTensor, Tensors
from gpucore.models.loading import Loader
from gpucore.models.model import Model
from gpucore.models.parameters import Matrix, Stored, constant, vector
from gpucore.models.state import Packed
from gpucore.ops import Norm, Projection


class Inputs(NamedTuple):
    """Texts packed end to end, as int32 tensors."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    spans: Tensor  # [tokens, 2]: where each token's text starts and ends
    pooled: Tensor  # [texts, 2]: the tokens that make each vector


@attrs.frozen
class Pipeline:
    description: Description
    device: Device
    dtype: DType  # of the activations
    model: Model
    pooler: Pooler
    stored: list[dict[str, FileTensor]]  # the tensors that it was made of, for each module that has any

    def forward(self, inputs: Inputs, x: Tensor, scratch: Scratch, out: Tensor, blocks: range) -> None:
        """Queue some of the model's blocks, which work in `x`. The last puts each text's vector in `out`."""
        model = self.model
        if model.blocks[0] in blocks:
            model.embedding(inputs.ids, inputs.positions, out=x)
        model.forward(x, [Packed(inputs.spans)] * len(model.layers), blocks, scratch)
        if model.blocks[-1] in blocks:
            self.pooler(x, inputs.pooled, out)


def load_pipeline(description: Description, device: Device, dtype: DType) -> Pipeline:
    checkpoint = description.checkpoint
    tensors = checkpoint.open_tensors()
    if description.bare:
        jobs.refuse_task_head(description.origin, tensors.by_name)
    encoder = Loader(checkpoint.model, tensors, dtype)
    if checkpoint.is_gguf:  # in a folder, the others belong to heads that are never run
        tensors.refuse_unused(description.architecture.name)

    stored, width = [tensors.used], description.architecture.width
    steps: list[Loader[Any]] = []
    for step in description.head:
        if isinstance(step, Dense):
            tensors = Tensors(checkpoint.source, step.folder)
            steps.append(Loader(_dense(step, width), tensors))
            stored.append(tensors.used)
            width = step.outputs
        else:
            steps.append(Loader(_normalize(width), tensors))

    pool_of(device).require(encoder.least_bytes, description.origin)
    model = encoder.load(device)
    pooler = Pooler(description.pooling, tuple(step.load(device) for step in steps))
    return Pipeline(description, device, dtype, model, pooler, stored)


def _dense(step: Dense, width: int) -> Projection:
    if step.inputs != width:
        raise ShapeMismatch(f"{step.folder} takes vectors {step.inputs} wide, but is given {width}")
    weight: Any = Matrix((Stored("linear.weight", (step.outputs, width)),))
    bias = vector("linear.bias", step.outputs) if step.bias else None
    return Projection((weight,), bias=bias, activation=step.activation)


def _normalize(width: int) -> Norm:
    """A vector of unit length is one whose root mean square is 1 / sqrt(width)."""
    return Norm(constant("normalize", np.full(width, width**-0.5)), epsilon=1e-24 / width)
