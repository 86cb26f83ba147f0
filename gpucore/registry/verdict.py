"""Why each candidate can or cannot be used: one record for exceptions, the API and the command line."""

from typing import Any

import attrs

from gpucore.core.info import DeviceInfo


class FallbackWarning(RuntimeWarning):
    """A GPU is there but cannot be used, so the work runs on the CPU."""


@attrs.frozen
class Verdict:
    """Whether a device can be used, and if not, why not and how to fix that. `gpucore.explain` gives these.

    A backend that finds no device gets one verdict for the whole backend.
    """

    backend: str
    info: DeviceInfo | None = None
    reason: str = ""  # why not; empty when it is usable
    fix: str = ""
    faulty: bool = False  # a GPU that should work does not
    broken: bool = False  # the plugin itself is at fault
    left_out: bool = False  # it was not asked for

    @property
    def usable(self) -> bool:
        """Whether `pick` could choose it. If not, `reason` says why."""
        return not self.reason

    @property
    def id(self) -> str:
        """The device's id, such as "cuda:0", or the backend's name where it found no device."""
        return self.info.id if self.info else self.backend

    def as_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""
        info = self.info and {**attrs.asdict(self.info), "features": sorted(map(str, self.info.features))}
        return {"id": self.id, "usable": self.usable, **attrs.asdict(self, recurse=False), "info": info}

    def __str__(self) -> str:
        name = f" ({self.info.name})" if self.info else ""
        fix = f". Fix: {self.fix}" if self.fix else ""
        return f"{self.id}{name}: {self.reason or 'usable'}{fix}"


class Explanation(tuple[Verdict, ...]):
    """Every verdict, the usable ones first and best first."""

    __slots__ = ()

    @property
    def picked(self) -> DeviceInfo | None:
        """The device that `pick` would return."""
        return self[0].info if self and self[0].usable else None

    def __str__(self) -> str:
        return "\n".join(
            f"{verdict}{', picked' if verdict.info and verdict.info is self.picked else ''}" for verdict in self
        )
