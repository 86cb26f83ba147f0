import shutil

import pytest

from support.encoder_models import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small BERT, which tests must not change."""
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model(tiny, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny, tmp_path / "model")
