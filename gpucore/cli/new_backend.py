"""`gpucore new-backend`"""

from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from string import Template

import click

from gpucore.cli.common import example
from gpucore.core.errors import InvalidArgument
from gpucore.registry.plugins import NAME, plugins

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "backend.py": "$module/__init__.py",
    "test_backend.py": "tests/test_backend.py",
}


@click.command(
    "new-backend",
    short_help="Write a package with a working backend to start from.",
    epilog=example("gpucore new-backend acme"),
)
@click.argument("name")
def command(name: str) -> None:
    """Write ./NAME: an installable package with a working backend and its tests."""
    folder, name = Path(name), name.lower()
    module = f"gpucore_{name.replace('-', '_')}"
    if not NAME.fullmatch(name):
        raise InvalidArgument(f"{name!r} is no backend name; start with a letter, then use letters, digits, '_' or '-'")
    if name in {plugin.name for plugin in plugins()} or find_spec(module):
        raise InvalidArgument(f"the name {name!r} is taken by something installed here; choose another")

    words = {"name": name, "module": module, "Class": name.title().replace("-", "").replace("_", "")}
    templates = resources.files("gpucore.cli") / "templates"
    try:
        folder.mkdir()
        for template, target in _FILES.items():
            path = folder / Template(target).substitute(words)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template((templates / f"{template}.template").read_text()).substitute(words))
    except OSError as error:
        raise InvalidArgument(f"cannot write ./{folder}: {error.strerror}") from error
    click.echo(f"Wrote ./{folder}. Next:\n  pip install -e ./{folder} pytest")
    click.echo(f"  pytest --pyargs gpucore.testing --backend {name}\n  GPUCORE_BACKEND={name} gpucore demo")
