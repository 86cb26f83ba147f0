import pytest
from click.testing import CliRunner

from gpucore.cli import main
from support.machines import Machine


def test_from_nothing_to_an_installed_backend_that_passes_everything(tmp_path):
    pytest.importorskip("pip")
    machine = Machine(tmp_path)
    assert machine.cli("new-backend", "Acme-Two").returncode == 0
    source = tmp_path / "Acme-Two/gpucore_acme_two/__init__.py"
    assert len(source.read_text().splitlines()) <= 150
    for command in (
        "pip install --no-index --no-deps --no-build-isolation ./Acme-Two",
        "pytest -p no:cacheprovider --pyargs gpucore.testing --backend acme-two",
        "pytest -p no:cacheprovider Acme-Two/tests",
    ):
        done = machine.run("-m", *command.split())
        assert done.returncode == 0, done.stdout + done.stderr
    program = "print(gpucore.pick().backend)"
    assert machine.python(program, GPUCORE_BACKEND="acme-two").stdout == "acme-two\n"
    assert machine.python(program).stdout == "cpu\n"


@pytest.mark.parametrize("name", ["cuda", "kernels", "auto", "9lives", "../up", "a b", "mine"])
def test_a_bad_or_taken_name_writes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert CliRunner().invoke(main, ["new-backend", name]).exit_code == 122
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]
