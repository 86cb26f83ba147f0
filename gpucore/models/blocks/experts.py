"""A mixture of experts (MoE), in place of the dense feed-forward network."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs

from gpucore.core.errors import FileFormat
from gpucore.models.blocks.scope import Scope
from gpucore.models.config import Config
from gpucore.models.parameters import Computed, Matrix, Stored
from gpucore.models.state import Context
from gpucore.ops import Experts, Norm, Router, Scoring, SharedExpert, moe
from gpucore.ops.transformer.linear_pair import ResidualStream

_MOST_EXPERTS = 4096  # the largest models have 512; each may be a tensor of its own

# What transformers usually calls its tensors.
EXPERT_TENSORS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_exps": "mlp.experts",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}

# For a tensor's name in GGUF, how else a checkpoint may hold it. The names are within a layer.
Forms: TypeAlias = Mapping[str, Sequence[Stored]]


@attrs.frozen
class ExpertSizes:
    count: int
    top_k: int
    inner: int  # the width within each

    @classmethod
    def read(cls, config: Config, inner: int | None = None) -> Self:
        """`inner` is for the families that have no setting for it."""
        count, top_k = config.count("expert_count", limit=_MOST_EXPERTS), config.count("expert_used_count")
        if top_k > count:
            raise FileFormat(f"{config.origin} cannot send each token to {top_k} of {count} experts")
        return cls(count, top_k, config.count("expert_feed_forward_length", inner))

    def usual_forms(self, width: int) -> Forms:
        """Each expert's gate above its up projection, or a tensor for each matrix."""
        count, inner = self.count, self.inner
        fused = Stored("ffn_gate_up_exps.weight", (count, 2 * inner, width))
        return {
            "ffn_gate_exps.weight": [
                fused._replace(rows=range(inner)),
                Stored("ffn_exps.*.gate_proj.weight", (count, inner, width)),
            ],
            "ffn_up_exps.weight": [
                fused._replace(rows=range(inner, 2 * inner)),
                Stored("ffn_exps.*.up_proj.weight", (count, inner, width)),
            ],
            "ffn_down_exps.weight": [Stored("ffn_exps.*.down_proj.weight", (count, width, inner))],
        }


@attrs.frozen
class MixtureOfExperts:
    """The arguments of `ops.moe`. To give the router its own norm or scales, or to add more, use `attrs.evolve`."""

    router: Router
    experts: Experts
    sizes: ExpertSizes
    width: int
    shared: SharedExpert | None = None
    shared_inner: int = 0
    routed_norm: Norm | None = None
    branch_norm: Norm | None = None
    scale: Any = None

    state = None

    @classmethod
    def declare(
        cls,
        scope: Scope,
        sizes: ExpertSizes,
        *,
        norm: str,
        shared_inner: int = 0,
        scoring: Scoring = "softmax_of_chosen",
        activation: str | None = None,
        biases: bool = False,
        forms: Forms | None = None,
    ) -> Self:
        """With a `shared_inner` it has a shared expert of that width, under a sigmoid gate."""
        width, count, inner = scope.architecture.width, sizes.count, sizes.inner
        before, activation = scope.norm(norm), activation or scope.architecture.activation
        layer, other_forms = f"blk.{scope.layer}.", forms or sizes.usual_forms(width)

        def stored(name: str, *shape: int) -> Stored:
            others = tuple(other._replace(name=layer + other.name) for other in other_forms.get(name, ()))
            return Stored(layer + name, shape, otherwise=others)

        def floats(name: str, *shape: int) -> Any:
            return Computed((stored(name, *shape),), lambda values: values.reshape(shape))

        def bias(name: str, *shape: int) -> Any:
            return floats(f"{name}.bias", *shape) if biases else None

        shapes = {"ffn_gate_exps": (inner, width), "ffn_up_exps": (inner, width), "ffn_down_exps": (width, inner)}
        matrices: Any = [Matrix((stored(f"{name}.weight", count, *shape),)) for name, shape in shapes.items()]
        gate, up, down = matrices
        each_bias = (bias(name, count, rows) for name, (rows, _) in shapes.items())
        experts = Experts(gate, up, down, count, activation, before, *each_bias)
        logits = floats("ffn_gate_inp.weight", count, width)
        router = Router(logits, sizes.top_k, before, bias("ffn_gate_inp", count), scoring)
        if not shared_inner:
            return cls(router, experts, sizes, width)

        rows = {"ffn_gate_shexp": shared_inner, "ffn_up_shexp": shared_inner}
        shared_up = attrs.evolve(scope.projection(rows, width, "none", activation=activation, gated=True), norm=before)
        shared_down = scope.projection({"ffn_down_shexp": width}, shared_inner, "none")
        shared = SharedExpert(shared_up, shared_down, floats("ffn_gate_inp_shexp.weight", 1, width))
        return cls(router, experts, sizes, width, shared, shared_inner)

    @property
    def inner_width(self) -> int:
        """A token's logits, and for each of its experts the inner values, with their copy in tiles or the result."""
        sizes = self.sizes
        routed = sizes.count + sizes.top_k * (sizes.inner + max(sizes.inner, self.width))
        return routed + (self.shared_inner + self.width if self.shared else 0)

    def __call__(self, x: ResidualStream, context: Context) -> None:
        stream = x.tensor()
        moe(stream, self.router, self.experts, self.shared, self.routed_norm, self.branch_norm, self.scale, out=stream)
