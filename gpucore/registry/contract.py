"""What a backend plugin supplies."""

from abc import ABC, abstractmethod
from pathlib import Path

from gpucore.core.device import Device
from gpucore.core.errors import DeviceNotFound, FeatureNotSupported
from gpucore.core.info import DeviceInfo
from gpucore.core.toolchain import Toolchain

API_VERSION = 1


class Unavailable(DeviceNotFound):
    """A backend has nothing to offer on this machine.

    `faulty` says that a GPU is there all the same, so that running on the CPU instead deserves a warning.
    """

    def __init__(self, reason: str, fix: str = "", *, faulty: bool = False) -> None:
        super().__init__(f"{reason}; {fix}" if fix else reason)
        self.reason, self.fix, self.faulty = reason, fix, faulty


class Backend(ABC):
    """One way to reach devices. Creating it must be cheap and load no driver."""

    name: str  # what `pick` takes: lower-case letters, digits, '_' and '-'
    api_version: int
    priority: int = 0  # between devices of one kind, the higher wins
    isolated: bool = False  # `probe` loads native drivers, so it runs in a child process, with a deadline
    environment: tuple[str, ...] = ()  # variables that change what `probe` finds

    @abstractmethod
    def probe(self) -> list[DeviceInfo]:
        """Describe every device without opening any, or raise Unavailable."""

    @abstractmethod
    def open(self, info: DeviceInfo) -> Device:
        """Open a device that `probe` described. Called once a device."""

    def precheck(self) -> None:  # noqa: B027
        """Raise Unavailable if that is plain without loading a driver, which saves starting a child."""

    def preload(self) -> None:  # noqa: B027
        """Import what `open` will need, touching no driver. `pick` calls this while it waits for a child."""

    def toolchain(self, target: str) -> Toolchain:
        """A compiler for `target` that needs no device, for ahead-of-time builds."""
        raise FeatureNotSupported(f"the {self.name} backend cannot compile without a device")

    def kernel_files(self) -> list[Path]:
        """The source of its tuned kernels, which ahead-of-time builds include."""
        return []

    def diagnose(self) -> dict[str, str]:
        """Facts for `gpucore doctor`, by label. Runs where `probe` runs, even if that fails."""
        return {}

    def settings(self) -> dict[str, str | list[str]]:
        """Variables for `gpucore doctor --env`; a list holds folders to put first. Runs where `probe` runs."""
        return {}
