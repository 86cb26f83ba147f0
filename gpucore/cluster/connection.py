"""Starting or joining Ray, and spreading workers over its devices."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import ray

from gpucore.core.errors import DeviceNotFound, InvalidArgument
from gpucore.core.locking import postponing_forks
from gpucore.ops.search.scoring import expect_count


def connect(address: str | None = None, **options: Any) -> None:
    """Join the cluster at `address` or at RAY_ADDRESS, or with neither, start a private instance on this machine.

    `options` go to `ray.init`. With no arguments, a connection that is already open is kept.
    """
    if ray.is_initialized():
        if address or options:
            raise InvalidArgument("Ray is already connected; call connect before anything uses Ray, or ray.shutdown()")
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        with private():
            ray.init(address, include_dashboard=False, **options)
        return
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise DeviceNotFound(f"cannot join a Ray cluster at {address!r}: {error}") from error


@contextlib.contextmanager
def private() -> Iterator[None]:
    """Ray nodes that start within the block listen on loopback, and contact no other address."""
    with postponing_forks():
        from ray._private import node, ray_constants

    # Left set, since Ray Data reads it again for each dataset, and would then poll a Prometheus port until exit.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with contextlib.ExitStack() as stack:
        # Despite its name, this variable chooses loopback on Linux too. This process read it at import.
        name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
        stack.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, "0")
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # With no dashboard, this process is left only to gather usage statistics. Even when those are off it asks
        # the clouds' metadata services where it is, and no setting stops that.
        stack.enter_context(patch.object(node.Node, "start_api_server"))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def gpu_count() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def device_name(device: object) -> str | None:
    if device is not None and not isinstance(device, str):
        raise InvalidArgument(f'each worker picks its own device, so give a name such as "cuda", not {device!r}')
    return device


def placement(name: str, count: int | None, options: Mapping[str, Any] | None) -> tuple[int, dict[str, Any]]:
    """How many workers to start, and Ray's options for each. By default each GPU gets one, or else each machine.

    A worker computes on all the cores it finds, so it reserves none, and never keeps Ray's own tasks waiting.
    """
    count = None if count is None else expect_count(name, count, 1)
    connect()
    gpus = gpu_count()
    count = count or gpus or sum(node["Alive"] for node in ray.nodes())
    # Ray packs small shares onto one GPU, so only a lone GPU can be left open to other work, by taking 1% of it.
    percent = 100 // math.ceil(count / gpus) if gpus > 1 else gpus
    return count, {"num_cpus": 0, "num_gpus": percent / 100, **(options or {})}
