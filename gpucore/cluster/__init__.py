"""More than one device or machine, on Ray. It needs the `ray` extra."""

from gpucore.formats.extras import require

for _module in ("ray", "pyarrow"):
    require(_module, "ray")

from gpucore.cluster.connection import connect  # noqa: E402
from gpucore.cluster.index import ShardedIndex  # noqa: E402
from gpucore.cluster.stages import embed, generate, rerank  # noqa: E402

__all__ = ["ShardedIndex", "connect", "embed", "generate", "rerank"]
