"""The entry points of installed packages.

`importlib.metadata.entry_points` fails whole on one package's malformed file, and lets an empty leftover folder hide
the package that replaced it. So each package is read here on its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import Distribution, EntryPoint, distributions
from pathlib import PurePath
from typing import NamedTuple

GROUP = "gpucore.backends"
OURS = "gpucore"
# As in pyproject.toml, for when gpucore's own metadata is what was lost.
BUNDLED = {"cpu": "gpucore_cpu", "cuda": "gpucore_cuda", "opencl": "gpucore_opencl"}


class Offer(NamedTuple):
    """A plugin that a package declares. Each copy of the package's metadata may have its own idea of where it is."""

    package: str
    name: str
    points: list[EntryPoint]  # the likeliest first
    stale: bool  # only a superseded copy declares it


class Damage(NamedTuple):
    path: str
    problem: str
    fix: str


def offers() -> list[Offer]:
    """Ours first, then by package and name. The first to claim a name keeps it, so the file system has no say."""
    copies: defaultdict[str, list[Distribution]] = defaultdict(list)
    for distribution in distributions():
        if GROUP in _read(distribution, "entry_points.txt"):
            copies[_normalized(_package(distribution))].append(distribution)

    found: dict[tuple[str, str], Offer] = {}
    for its_copies in copies.values():
        package = _package(its_copies[0])
        for place, distribution in enumerate(_likeliest_first(its_copies)):
            for point in _entry_points(distribution):
                stale = place > 0 and not (package == OURS and point.name in BUNDLED)
                found.setdefault((package, point.name), Offer(package, point.name, [], stale)).points.append(point)
    for name, module in BUNDLED.items():
        found.setdefault((OURS, name), Offer(OURS, name, [], False)).points.append(EntryPoint(name, module, GROUP))
    return sorted(found.values(), key=lambda offer: (offer.package != OURS, offer.package, offer.stale, offer.name))


def damage() -> list[Damage]:
    """What is wrong with the metadata of any installed package. It reads them all, so only the doctor asks."""
    found = []
    neighbours: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for distribution in distributions():
        path, package = _path(distribution), _package(distribution)
        if not _field(distribution, "Name"):
            fix = f"delete it, and if {package} then fails, reinstall that"
            found.append(Damage(path, "its metadata is missing or unreadable, as after an interrupted uninstall", fix))
            continue
        if problem := _problem(distribution):
            found.append(Damage(path, problem, f"pip install --force-reinstall --no-deps {package}"))
        neighbours[_folder(distribution), _normalized(package)].append(path)
    for (_, package), paths in neighbours.items():
        if len(paths) > 1:
            fix = f"delete them, then pip install --force-reinstall --no-deps {package}"
            found.append(Damage(" and ".join(sorted(paths)), f"{package} is installed more than once here", fix))
    return sorted(set(found))


def _problem(distribution: Distribution) -> str:
    for file in ("METADATA", "entry_points.txt"):
        try:
            text = distribution.read_text(file)
        except (OSError, ValueError) as error:
            return f"{file} cannot be read: {error}"
        if text is None and f".dist-info/{file}," in _read(distribution, "RECORD"):
            return f"{file} is missing or unreadable"
    for _, line in _lines(distribution):
        if not _parse(line):
            return f"entry_points.txt has the malformed line {line[:80]!r}"
    return ""


def _read(distribution: Distribution, file: str) -> str:
    """As much of a file as can be read."""
    try:
        return distribution.read_text(file) or ""
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    except Exception:  # any finder may supply a distribution, and fail in its own way
        return ""


def _lines(distribution: Distribution) -> Iterator[tuple[str, str]]:
    """Each line of `entry_points.txt` that should declare one, with its group."""
    group = ""
    for line in map(str.strip, _read(distribution, "entry_points.txt").removeprefix("\ufeff").splitlines()):
        if line.startswith("[") and line.endswith("]"):
            group = line.strip("[]")
        elif line and not line.startswith("#"):
            yield group, line


def _parse(line: str) -> tuple[str, str] | None:
    name, _, value = map(str.strip, line.partition("="))
    return (name, value) if name and value else None


def _entry_points(distribution: Distribution) -> Iterator[EntryPoint]:
    for group, line in _lines(distribution):
        if group == GROUP and (pair := _parse(line)) and EntryPoint.pattern.match(pair[1]):
            yield EntryPoint(*pair, GROUP)


def _likeliest_first(copies: list[Distribution]) -> list[Distribution]:
    """As `sys.path` orders their folders, and within a folder the newest."""
    if len(copies) == 1:
        return copies
    folders = [_folder(copy) for copy in copies]
    newest = sorted(copies, key=lambda copy: [*map(int, re.findall(r"\d+", _field(copy, "Version")))], reverse=True)
    return sorted(newest, key=lambda copy: folders.index(_folder(copy)))


def _field(distribution: Distribution, name: str) -> str:
    text = _read(distribution, "METADATA") or _read(distribution, "PKG-INFO") or _read(distribution, "")
    match = re.search(rf"^{name}: *(\S+)", text, re.MULTILINE | re.IGNORECASE)
    return match[1] if match else ""


def _package(distribution: Distribution) -> str:
    return _field(distribution, "Name") or PurePath(_path(distribution)).stem.partition("-")[0]


def _normalized(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _path(distribution: Distribution) -> str:
    return str(getattr(distribution, "_path", distribution))  # nothing public gives the metadata's own folder


def _folder(distribution: Distribution) -> str:
    return str(PurePath(_path(distribution)).parent)
