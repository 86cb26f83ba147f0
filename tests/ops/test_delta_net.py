"""What the scheduler counts on, beyond the definition."""

import numpy as np
import pytest

from gpucore import ops

SIZES, TOKENS = ops.DeltaHeads(2, 128, 4, 128), 160


class Layer:
    def __init__(self, device, rate=(-0.01, -0.1, -1, -500)):
        rng = np.random.default_rng(0)
        self.device, self.x = device, rng.standard_normal((TOKENS, SIZES.inputs), np.float32)
        taps = rng.standard_normal((4, SIZES.channels))
        taps, rate, bias, norm = (device.asarray(each, "float32") for each in (taps, rate, [0] * 4, [1] * 128))
        self.net = ops.DeltaNet(taps, rate, bias, ops.Norm(norm), tiled=True)
        self.state = device.zeros((4, 3, SIZES.channels)), device.zeros((4, SIZES.heads, 128, 128))

    def run(self, first, end, source, targets):
        """A pass of one shape, whatever part of the sequence it has. `targets` are slots by position."""
        places = [*range(first, end), *[-1] * (TOKENS - end + first)]
        columns = places, [[0] * 3], [0, end - first], [source], [targets.get(place, -1) for place in places]
        positions, tables, starts, *slots = (self.device.asarray(each, "int32") for each in columns)
        x, batch = self.device.asarray(self.x[places]), ops.Batch(positions, tables, starts)
        return ops.delta_net(x, self.net, *self.state, batch, ops.Slots(*slots)).numpy()[: end - first]


@pytest.fixture
def layer(device):
    return Layer(device)


def test_a_pass_that_resumes_from_a_page_gives_the_same_bits(layer):
    layer.run(0, 37, -1, {36: 0})
    whole = layer.run(37, TOKENS, 0, {50: 3, 63: 1, TOKENS - 1: 0})
    np.testing.assert_array_equal(layer.run(64, TOKENS, 1, {TOKENS - 1: 2}), whole[64 - 37 :])
    for tensor in layer.state:
        np.testing.assert_array_equal(tensor.numpy()[0], tensor.numpy()[2])


def test_neither_snapshots_nor_later_tokens_change_a_bit(layer):
    whole = layer.run(0, TOKENS, -1, {10: 3, 99: 0})
    np.testing.assert_array_equal(layer.run(0, 100, -1, {99: 1}), whole[:100])
    for tensor in layer.state:
        np.testing.assert_array_equal(tensor.numpy()[0], tensor.numpy()[1])
    assert np.isfinite(whole).all()  # though one head's decay underflows
