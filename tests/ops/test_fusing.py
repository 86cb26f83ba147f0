"""What is decomposed around an implementation of `linear`, and what `ResidualStream` puts off."""

import itertools

import numpy as np
import pytest

from gpucore import ops
from gpucore.ops import PLAIN, Norm, Projection, Weight
from gpucore.ops.transformer.linear_pair import ResidualStream
from support.decoders import plain_device

NORMS = ("norm", "branch_norm", "post_norm")
CHOICES = list(itertools.product([False, True], repeat=3))


@pytest.fixture
def tensor():
    device, rng = plain_device(), np.random.default_rng(0)
    return lambda *shape: device.asarray(rng.standard_normal(shape, np.float32))


def projection(tensor, *norms, **more):
    matrix = tensor(8, 8)
    weights = (Weight(PLAIN, matrix.dtype, matrix.shape, (matrix,)),)
    return Projection(weights, **{name: Norm(tensor(8)) for name in norms}, **more)


@pytest.mark.parametrize("declared", CHOICES, ids=str)
def test_an_implementation_gets_only_the_norms_that_it_fuses(tensor, declared):
    @ops.fusing(**dict(zip(NORMS, declared, strict=True)))
    def multiply(x, weights, norm, epilogue, out):
        got = norm, epilogue.branch_norm, epilogue.post_norm
        assert all(fuses or not each for fuses, each in zip(declared, got, strict=True))
        named = epilogue._replace(activation=ops.ACTIVATIONS[epilogue.activation].lower())
        ops.linear(x, weights, norm=norm, **named._asdict(), out=out)

    for given, in_place in itertools.product(CHOICES, [False, True]):
        call = projection(tensor, *itertools.compress(NORMS, given), bias=tensor(8), activation="gelu")
        x, out = tensor(3, 8), tensor(3, 8)
        residual = out if in_place else None
        wanted = call(x, residual).numpy()
        multiply(x, **call.arguments, residual=residual, out=out)
        np.testing.assert_allclose(out.numpy(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("norms", list(itertools.product([(), ("branch_norm",), NORMS], repeat=2)), ids=str)
def test_two_branches_in_a_row_both_reach_the_stream(tensor, norms):
    x, reader = tensor(2, 8), projection(tensor, "norm")
    stream, wanted = ResidualStream(x.copy()), x
    for names in norms:
        branch, y = projection(tensor, *names), tensor(2, 8)
        stream.add(branch, y)
        wanted = branch(y, residual=wanted)
    np.testing.assert_array_equal(stream.project(reader).numpy(), reader(wanted).numpy())
    np.testing.assert_array_equal(stream.tensor().numpy(), wanted.numpy())
