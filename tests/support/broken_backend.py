"""A plugin whose one device has the flaw that the variable FLAW names."""

import os
import threading
import time

import numpy as np

from gpucore.plugin import Backend, DeviceInfo, HostDevice, hookimpl

FLAW = os.environ.get("FLAW", "")


class Sound(HostDevice):
    claims = ()


class IgnoresOffsets(Sound):
    def raw_write(self, handle, offset, data):
        super().raw_write(handle, 0, data)


class CopiesOneByteTooMany(Sound):
    def raw_copy(self, target, target_offset, source, source_offset, nbytes):
        room = min(target.size - target_offset, source.size - source_offset)
        super().raw_copy(target, target_offset, source, source_offset, min(nbytes + 1, room))


class WritesLate(Sound):
    """It keeps the caller's array instead of copying it."""

    pending = ()

    def raw_write(self, *arguments):
        self.pending += (arguments,)

    def raw_read(self, *arguments):
        pending, self.pending = self.pending, ()
        for write in pending:
            super().raw_write(*write)
        super().raw_read(*arguments)


class HandsOutOneBlockTwice(Sound):
    arena = np.empty(1 << 25, np.uint8)

    def raw_allocate(self, nbytes):
        return self.arena[:nbytes]


class Leaks(Sound):
    kept = ()

    def raw_release(self, handle):
        self.kept += (handle,)


class MisnamesOutOfMemory(Sound):
    def raw_allocate(self, nbytes):
        try:
            return super().raw_allocate(nbytes)
        except MemoryError:
            raise RuntimeError("error 2") from None


class DoesNotSynchronize(Sound):
    def raw_read_later(self, *arguments):
        self.still_queued = arguments


class SharesAStagingArea(Sound):
    def raw_write(self, handle, offset, data):
        self.staged = data.copy()
        time.sleep(0.001)
        super().raw_write(handle, offset, np.resize(self.staged, data.size))


class FallsBackToOtherMemory(Sound):
    def raw_resident(self, handle):
        return False


class ClaimsKernels(Sound):
    claims = ("kernels",)


class Hangs(Sound):
    def raw_synchronize(self):
        threading.Event().wait()


def GivesNan(a, b, out):
    out.view()[...] = a.view() * np.float32("nan")


def SkipsTheLastElement(a, b, out):
    out.view().reshape(-1)[:-1] = (a.view() + b.view()).reshape(-1)[:-1]


def WritesPastItsOutput(a, b, out):
    out.view()[...] = a.view() + b.view()
    out.buffer.fill(0, out.offset + out.nbytes, 1)


def _two_float_tensors(call):
    return call.a.dtype == getattr(call.b, "dtype", None) == "float32"


class Broken(Backend):
    name, api_version = "broken", 1
    device = globals()[FLAW] if isinstance(globals().get(FLAW), type) else Sound

    def probe(self):
        return [DeviceInfo(backend=self.name, name=FLAW, memory="4GiB", features={"host_view", *self.device.claims})]

    def open(self, info):
        return self.device(info)


@hookimpl
def gpucore_backend():
    return Broken()


@hookimpl
def gpucore_register_ops(ops):
    for flawed in (GivesNan, SkipsTheLastElement, WritesPastItsOutput):
        if flawed.__name__ == FLAW:
            ops["add"].implement(backend="broken", when=_two_float_tensors)(flawed)
