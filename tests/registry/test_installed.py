"""Damaged package metadata, as interrupted installs and hand edits leave it."""

import json
import sys
import tomllib
from pathlib import Path

import pytest

from gpucore.registry import installed
from support.machines import Machine, write

POINTS = "[gpucore.backends]\nacme = acme\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder of packages."""
    discover = installed.distributions
    monkeypatch.setattr(installed, "distributions", lambda: discover(path=[str(tmp_path)]))
    return tmp_path


def install(site, package, version, entry_points, metadata=None):
    folder = site / f"{package}-{version}.dist-info"
    write(folder / "METADATA", f"Name: {package}\nVersion: {version}\n" if metadata is None else metadata)
    write(folder / "RECORD", f"{folder.name}/METADATA,,\n{folder.name}/entry_points.txt,,\n")
    write(folder / "entry_points.txt", entry_points)
    return folder


def loop(path):
    """Unreadable even to root."""
    path.unlink()
    path.symlink_to(path)


DAMAGE = {
    "malformed": lambda folder: write(folder / "entry_points.txt", "[console_scripts]\nno equals sign\n"),
    "undecodable": lambda folder: write(folder / "entry_points.txt", b"[gpucore.backends]\n\xff\xfe\x00"),
    "unreadable": lambda folder: loop(folder / "entry_points.txt"),
    "no entry points": lambda folder: (folder / "entry_points.txt").unlink(),
    "no metadata": lambda folder: (folder / "METADATA").unlink(),
    "undecodable metadata": lambda folder: write(folder / "METADATA", b"\xff\xfe"),
    "empty": lambda folder: [file.unlink() for file in folder.iterdir()],
}


def offered():
    return {offer.name: offer.points[0].value for offer in installed.offers() if not offer.stale}


@pytest.mark.skipif(sys.platform == "win32", reason="makes links")
@pytest.mark.parametrize("victim", ["other-1.0", "gpucore-0.1.0", "gpucore-0.0.9", "acme-0.9", "acme-1.1"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_every_sound_plugin_is_found_and_the_damage_is_named(site, kind, victim):
    install(site, "gpucore", "0.1.0", "[gpucore.backends]\ncpu = gpucore_cpu\n")
    install(site, "acme", "1.0", POINTS)
    assert installed.damage() == []
    folder = install(site, *victim.split("-"), "")
    DAMAGE[kind](folder)
    found = {offer.name: offer.points[0].value for offer in installed.offers()}
    assert found == {"acme": "acme", **installed.BUNDLED}
    assert any(str(folder) in damage.path for damage in installed.damage())


@pytest.mark.parametrize(
    "text", [b"[console_scripts]\noops\n" + POINTS.encode(), b"# caf\xe9\n" + POINTS.encode(), "\ufeff" + POINTS]
)
def test_a_plugin_outlives_damage_elsewhere_in_its_own_file(site, text):
    install(site, "acme", "1.0", text)
    assert offered()["acme"] == "acme"


def test_of_two_copies_the_newer_counts(site):
    install(site, "acme", "1.9", "[gpucore.backends]\nacme = acme_old\ngone = acme_gone\n")
    install(site, "acme", "1.10", POINTS)
    assert offered() == {"acme": "acme", **installed.BUNDLED}


def test_the_bundled_plugins_are_those_that_the_project_declares():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["entry-points"][installed.GROUP] == installed.BUNDLED


def test_ops_compile_and_run_amid_damage_and_the_doctor_names_it(tmp_path):
    machine = Machine(tmp_path)
    machine.install("careless", entry_points="[console_scripts]\nno equals sign\n")
    machine.install("gpucore", "0.0.8", "[gpucore.backends]\ncpu = gpucore.moved\ngone = gpucore.gone\n")
    (machine.packages / "gpucore-0.0.9.dist-info").mkdir()
    done = machine.cli("doctor", "--json", "--device", "cpu", GPUCORE_CACHE_DIR=str(tmp_path / "cold"))
    assert done.returncode == 0, done.stdout + done.stderr
    paths = " ".join(each["path"] for each in json.loads(done.stdout)["damaged_packages"])
    assert all(name in paths for name in ("careless-1.0", "gpucore-0.0.8", "gpucore-0.0.9"))
    program = "x = gpucore.pick('cpu').zeros(1 << 16); print(gpucore.ops.softmax(x).numpy().sum())"
    assert machine.python(program, GPUCORE_CACHE_DIR=str(tmp_path / "cold")).stdout == "1.0\n"


def test_the_server_imports_amid_damage(tmp_path):
    pytest.importorskip("gpucore.serve")
    machine = Machine(tmp_path)
    machine.install("careless", entry_points="[console_scripts]\nno equals sign\n")
    assert machine.python("from gpucore.serve import Server; print(Server.__name__)").stdout == "Server\n"
