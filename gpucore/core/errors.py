"""Every error gpucore raises, each with a stable code and the built-in type a caller would catch."""

import re
import traceback
from collections.abc import Iterable
from typing import ClassVar

from gpucore.core.locking import postponing_forks


class Error(Exception):
    """Base of all gpucore errors. The text reads `[GPU-E106] BUDGET_EXCEEDED: what happened`."""

    code: ClassVar[int] = 99
    name: ClassVar[str] = "UNKNOWN"

    def __init_subclass__(cls, code: int | None = None) -> None:
        if code is not None:
            cls.code = code
            cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).upper()

    @property
    def message(self) -> str:
        """The text without its code."""
        return str(self.args[0]) if self.args else ""

    def __str__(self) -> str:
        return f"[GPU-E{self.code:03}] {self.name}: {self.message}"


class InferenceFailed(Error, ArithmeticError, code=100):
    """A model gave output that is not finite."""


class FileFormat(Error, ValueError, code=101):
    """A file is missing, damaged, cut off or of another kind."""


class DtypeMismatch(Error, TypeError, code=102):
    """An element type is not the one needed."""


class ShapeMismatch(Error, ValueError, code=103):
    """A shape or width is not the one needed."""


class OutOfMemory(Error, MemoryError, code=104):
    """The device has no room for an allocation."""


class CopyFailed(Error, ValueError, code=105):
    """A copy is out of bounds, or cannot run now."""


class BudgetExceeded(Error, MemoryError, code=106):
    """An allocation would pass the device's budget."""


class ValidationFailed(Error, ValueError, code=107):
    """A result differs from its reference."""


class Timeout(Error, TimeoutError, code=108):
    """Work took longer than it was allowed."""


class NotResident(Error, RuntimeError, code=109):
    """Memory that should be on the device is not."""


class SyntheticOutput(Error, ValueError, code=110):
    """A model's output is constant or a sine wave."""


class DeviceNotFound(Error, RuntimeError, code=111):
    """No device fits the request. `verdicts` says why, for each candidate."""

    def __init__(self, message: str, verdicts: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.verdicts = verdicts


class FeatureNotSupported(Error, NotImplementedError, code=112):
    """The device cannot do what was asked."""


class InvalidBuffer(Error, ValueError, code=113):
    """A buffer was freed, or belongs to another device."""


class CompileFailed(Error, RuntimeError, code=114):
    """Kernel source did not compile."""


class MockDevice(Error, RuntimeError, code=115):
    """A simulated device was offered for real work."""


class LaunchFailed(Error, RuntimeError, code=116):
    """The driver refused a kernel launch."""


class DeviceLost(Error, RuntimeError, code=117):
    """A fatal error ended the device until the process restarts."""


class DriverError(Error, RuntimeError, code=118):
    """A driver call failed. `driver_code` is the driver's own number."""

    def __init__(self, message: str, driver_code: int | None = None) -> None:
        super().__init__(message)
        self.driver_code = driver_code


class PluginError(Error, RuntimeError, code=119):
    """A plugin is broken."""


class UnsupportedModel(Error, ValueError, code=121):
    """A model needs an architecture, tokenizer or option that gpucore lacks."""


class InvalidArgument(Error, ValueError, TypeError, code=122):
    """An argument has a wrong value or type."""


class NotInitialized(Error, RuntimeError, code=123):
    """Something was used after it was closed, or after a fork."""


def suggest(kind: str, name: str, valid: Iterable[str]) -> str:
    """Text for a mistyped name: the nearest valid one, and all of them."""
    with postponing_forks():
        import difflib

    names = sorted(valid)
    nearest = "".join(f" (did you mean {match!r}?)" for match in difflib.get_close_matches(name, names, 1))
    return f"there is no {kind} {name!r}{nearest}; choose from {', '.join(names)}"


def clear_frames(error: BaseException | None) -> None:
    """Drop the locals that an error and its causes keep alive. What a closure among those frames captured stays."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
