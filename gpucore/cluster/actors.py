"""The actors of a sharded index, called all at once."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from gpucore.cluster.shard import Shard
from gpucore.core.errors import DeviceLost, Error, InvalidArgument, NotInitialized, Timeout

# A call whose actor dies is run again on a new one, twice at most.
_OPTIONS = {"max_restarts": -1, "max_task_retries": 2, "scheduling_strategy": "SPREAD"}


class ActorGroup:
    def __init__(
        self, folder: Path, count: int, device: str | None, options: Mapping[str, Any], timeout: float
    ) -> None:
        try:
            actor: Any = ray.remote(Shard).options(**{**_OPTIONS, **options})
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"Ray refused the ray_options: {error}") from error
        self.actors = [actor.remote(folder, number, device) for number in range(count)]
        self._timeout = timeout

    def call(self, method: str, *shared: Any, each: Iterable[Any] | None = None) -> list[Any]:
        """Every shard's answer, or else an error. `each` has a last argument for each shard."""
        if not (self.actors and ray.is_initialized()):
            raise NotInitialized("this index was closed, or Ray was shut down; load it again")
        arguments = [shared] * len(self.actors) if each is None else [(*shared, last) for last in each]
        calls = [getattr(actor, method).remote(*own) for actor, own in zip(self.actors, arguments, strict=True)]
        deadline = time.monotonic() + self._timeout
        try:
            return [self._answer(number, call, deadline) for number, call in enumerate(calls)]
        except Error:
            # Let the other shards finish, so that none writes a file after the caller has cleared up.
            ray.wait(calls, num_returns=len(calls), timeout=max(deadline - time.monotonic(), 0))
            for actor, call in zip(self.actors, calls, strict=True):
                if _lost_its_device(call):
                    ray.kill(actor, no_restart=False)  # only a new process can use that device again
            raise

    def _answer(self, number: int, call: Any, deadline: float) -> Any:
        try:
            return ray.get(call, timeout=max(deadline - time.monotonic(), 0))
        except GetTimeoutError:
            raise Timeout(
                f"shard {number} gave no answer within {self._timeout:g} s; "
                "see whether Ray has the resources to place it, or give a longer timeout"
            ) from None
        except RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from None
            raise Error(f"shard {number} failed: {error.cause!r}") from error
        except RayError as error:
            raise DeviceLost(f"shard {number} was lost, so there is no whole answer: {error}") from error

    def close(self) -> None:
        actors, self.actors = self.actors, []
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)


def _lost_its_device(call: Any) -> bool:
    try:
        ray.get(call, timeout=0)
    except RayError as error:
        return isinstance(error, RayTaskError) and isinstance(error.cause, DeviceLost)
    return False
