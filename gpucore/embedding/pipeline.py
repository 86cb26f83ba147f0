"""An embedding model on a device: the encoder, then pooling and the steps that follow it."""

from typing import NamedTuple

import attrs

from gpucore import ops
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import DType, float16
from gpucore.core.tensor import Tensor
from gpucore.embedding import jobs
from gpucore.embedding.description import Description
from gpucore.models.checkpoint import FileTensor, Tensors
from gpucore.models.encoder import EncoderModel
from gpucore.models.headroom import with_headroom
from gpucore.models.loading import Loader
from gpucore.models.state import Packed
from gpucore.ops import Norm, Projection


class Inputs(NamedTuple):
    """Texts packed end to end. The tensors are int32."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    context: Packed
    pooled: Tensor  # [texts, 2]: the tokens that make each vector


@attrs.frozen
class Pipeline:
    description: Description
    device: Device
    dtype: DType  # of the activations
    model: EncoderModel
    head: tuple[Projection | Norm, ...]  # what follows pooling
    stored: list[dict[str, FileTensor]]  # the tensors that it was made of, for each module that has any

    def forward(self, inputs: Inputs, x: Tensor, out: Tensor, blocks: range) -> None:
        """Queue some of the model's blocks, which work in `x`. The last puts each text's vector in `out`."""
        model = self.model
        if model.blocks[0] in blocks:
            model.embedding(inputs.ids, inputs.positions, out=x)
        model.forward(x, [inputs.context] * len(model.layers), blocks)
        if model.blocks[-1] in blocks:
            if model.final_norm:
                ops.norm(x, model.final_norm, out=x)
            vectors = ops.pool(x, inputs.pooled, self.description.pooling, out=None if self.head else out)
            for step in self.head:
                target = out if step is self.head[-1] else None
                vectors = ops.norm(vectors, step, out=target) if isinstance(step, Norm) else step(vectors, out=target)


def load_pipeline(description: Description, device: Device, dtype: DType) -> Pipeline:
    checkpoint = description.checkpoint
    tensors = checkpoint.open_tensors()
    if description.bare and not description.score_activation:
        jobs.refuse_task_head(description.origin, tensors.by_name)
    encoder = Loader(with_headroom(description.model) if dtype is float16 else description.model, tensors, dtype)

    stored, steps = [tensors.used], []
    for step in description.head:
        own = tensors if step.folder is None else Tensors(checkpoint.source, step.folder)
        if own is not tensors:
            stored.append(own.used)
        steps.append(Loader(step.declared, own))
    if tensors.is_gguf:  # in a folder, the others belong to heads that are never run
        tensors.refuse_unused(description.architecture.name)

    pool_of(device).require(encoder.least_bytes, description.origin)
    model = encoder.load(device)
    return Pipeline(description, device, dtype, model, tuple(step.load(device) for step in steps), stored)
