"""An assignment works or raises."""

import copy

import pytest

import gpucore
from gpucore.plugin import Backend, DeviceInfo, HostDevice, hookimpl


def assert_takes_no_assignment(target, *names):
    for name in names:
        before = getattr(target, name)
        with pytest.raises(AttributeError):
            setattr(target, name, object())
        assert getattr(target, name) is before
    with pytest.raises(AttributeError):
        target.no_such_setting = 1


def test_on_what_a_device_makes(device):
    tensor = device.zeros((2, 3))
    assert_takes_no_assignment(tensor, "shape", "dtype", "device", "buffer", "offset", "size", "nbytes", "ndim")
    assert_takes_no_assignment(tensor.buffer, "nbytes", "name", "device", "lease")
    for made in (device.stream(), device.event(), device.record(), device.timer()):
        assert_takes_no_assignment(made, "device")
    with pytest.raises(AttributeError, match="shape cannot be changed"):
        del tensor.shape
    assert copy.copy(tensor).buffer is tensor.buffer


def test_on_a_device(device):
    with pytest.raises(AttributeError, match="set_budget"):
        device.budget = "1GiB"
    for name in ("name", "id", "index", "features", "level", "info"):
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(device, name, None)
    with pytest.raises(AttributeError, match="would do nothing"):
        device.threads = 2


def test_another_backend_keeps_attributes_of_its_own():
    class Counting(HostDevice):
        def __init__(self, info):
            self.allocated = 0
            super().__init__(info)
            self.name = self.name.upper()

        def raw_allocate(self, nbytes):
            self.allocated += 1
            self.latest = nbytes
            return super().raw_allocate(nbytes)

    class Acme(Backend):
        name, api_version = "acme", 1

        def probe(self):
            return [DeviceInfo(backend="acme", name="Acme", memory="1GiB", features={"host_view"})]

        def open(self, info):
            device = Counting(info)
            device.driver_version = "7"
            return device

        @hookimpl
        def gpucore_backend(self):
            return self

    gpucore.register(plugin := Acme())
    try:
        device = gpucore.pick("acme")
        device.allocate(256)
        assert (device.allocated, device.latest, device.name, device.driver_version) == (1, 256, "ACME", "7")
        for name in ("name", "budget"):
            with pytest.raises(AttributeError):
                setattr(device, name, 1)
    finally:
        gpucore.unregister(plugin)
