"""An opened device."""

from gpucore.core.info import DeviceInfo


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info


def active() -> Device | None:
    return None


def forget_dispatch() -> None:
    pass
