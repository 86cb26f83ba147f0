"""An HTTP worker with OpenAI's API, for programs in any language. It needs the `serve` extra."""

from gpucore.formats.extras import require

for _module in ("starlette", "uvicorn", "orjson", "prometheus_client", "pydantic"):
    require(_module, "serve")

from gpucore.serve.server import Server  # noqa: E402
from gpucore.serve.settings import Settings  # noqa: E402

__all__ = ["Server", "Settings"]
