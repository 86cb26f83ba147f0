import pytest

import gpucore
from gpucore.cluster.crew import Crew


def test_an_option_that_ray_lacks_is_named(tmp_path):
    with pytest.raises(gpucore.InvalidArgument, match=r"ray_options.* gpus "):
        Crew(tmp_path, 1, "cpu", {"gpus": 1}, 1.0)
