"""An embedding model on a device: the encoder, then pooling and the steps that follow it."""

import dataclasses
from typing import Any, NamedTuple

import attrs

from gpucore import ops
from gpucore.core.device import Device, pool_of
from gpucore.core.dtypes import DType, float16
from gpucore.core.features import Feature
from gpucore.core.tensor import Tensor
from gpucore.embedding import jobs
from gpucore.embedding.description import Description
from gpucore.models.checkpoint import FileTensor, Tensors
from gpucore.models.encoder import EncoderModel
from gpucore.models.headroom import with_headroom
from gpucore.models.loading import Loader
from gpucore.models.parameters import Matrix
from gpucore.models.state import Packed
from gpucore.ops import Norm, Projection, Weight
from gpucore.ops.dispatch.operands import transform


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
    # Tensor cores would round float32 factors to float16, which moves a logit of 10 in its third decimal.
    exact = description.score_activation and dtype is not float16 and device.supports(Feature.TENSOR_CORES)
    as_wanted = _unprepared if exact else lambda declared: declared
    encoder = Loader(
        with_headroom(description.model) if dtype is float16 else as_wanted(description.model), tensors, dtype
    )

    stored, steps = [tensors.used], []
    for step in description.head:
        own = tensors if step.folder is None else Tensors(checkpoint.source, step.folder)
        if own is not tensors:
            stored.append(own.used)
        steps.append(Loader(as_wanted(step.declared), own))
    if tensors.is_gguf:  # in a folder, the others belong to heads that are never run
        tensors.refuse_unused(description.architecture.name)

    pool_of(device).require(encoder.least_bytes, description.origin)
    loaded = encoder.load(device), tuple(step.load(device) for step in steps)
    model, head = transform(loaded, lambda leaf: leaf, _with_weights) if exact else loaded
    return Pipeline(description, device, dtype, model, head, stored)


def _unprepared(declared: Any) -> Any:
    """Its matrices load as plain tensors, and not in a backend's layout."""
    return transform(declared, lambda leaf: dataclasses.replace(leaf, plain=True) if isinstance(leaf, Matrix) else leaf)


def _with_weights(record: Any) -> Any:
    """A product over plain tensors, which the portable kernels multiply in float32."""
    if not isinstance(record, Projection):
        return record
    tensors: Any = record.weights
    return attrs.evolve(record, weights=tuple(Weight(ops.PLAIN, each.dtype, each.shape, (each,)) for each in tensors))
