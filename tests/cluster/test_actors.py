import pytest

import gpucore
from gpucore.cluster.actors import ActorGroup


def test_an_option_that_ray_lacks_is_named(tmp_path):
    with pytest.raises(gpucore.InvalidArgument, match=r"ray_options.* gpus "):
        ActorGroup(tmp_path, 1, "cpu", {"gpus": 1}, 1.0)
