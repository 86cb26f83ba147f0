"""The processor as a device."""

import psutil

from gpucore.plugin import HostDevice


class CpuDevice(HostDevice):
    def raw_free_memory(self) -> int:
        return int(psutil.virtual_memory().available)
