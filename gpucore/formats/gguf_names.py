"""What the names of GGUF files say: the parts of a split model, and its quantisation."""

import re
from collections.abc import Iterable

from gpucore.core.errors import FileFormat
from gpucore.formats.hub import Snapshot

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_DYNAMIC = "UD-"  # Unsloth's variant of a quantisation
_TYPE = r"(?:[IT]?Q|B?F|FP|MXFP|NVFP)\d+(?:_[A-Z\d]{1,3})*"
_QUANTISATION = re.compile(rf"(?<![A-Z\d])(?:{_DYNAMIC})?{_TYPE}(?![A-Z\d])")


def parts(name: str) -> list[str]:
    """The files of the model that `name` is, or is any part of."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{index:05}-of-{count}{suffix}" for index in range(1, int(count) + 1)] or [name]


def choose(snapshot: Snapshot, wanted: str, origin: str) -> str:
    """The file of a repository in the quantisation `wanted`, or of that very name. A cached one costs no request."""
    label, on_disk = wanted.upper(), snapshot.cached_names()
    if wanted in on_disk:
        return wanted
    cached = _by_quantisation(on_disk)
    if len(cached.get(label, ())) == 1:
        return cached[label][0]
    try:
        names = snapshot.names()
    except FileFormat as error:
        if not cached:
            raise
        return _only_match(cached, label, f"the cache of {origin}", f"; {error.message}")
    return wanted if wanted in names else _only_match(_by_quantisation(names), label, origin)


def only_model(names: Iterable[str], origin: str) -> str | None:
    """The file of the one model among `names`, or None if there is none."""
    files = _by_quantisation(names)
    if len(models := [name for each in files.values() for name in each]) > 1:
        raise FileFormat(f"{origin} has several models; after a colon, name one of {_choices(files)}")
    return models[0] if models else None


def _only_match(files: dict[str, list[str]], label: str, origin: str, note: str = "") -> str:
    matches = files.get(label) or files.get(_DYNAMIC + label, [])
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise FileFormat(f"{origin} has several {label} models; after the colon, name one of {', '.join(matches)}")
    raise FileFormat(f"{origin} has no {label} model; it has {_choices(files) or 'no GGUF files'}{note}")


def _choices(files: dict[str, list[str]]) -> str:
    return ", ".join(choice for label, names in sorted(files.items()) for choice in ([label] if label else names))


def _by_quantisation(names: Iterable[str]) -> dict[str, list[str]]:
    """One file for each model, be it whole, split or both. Those whose name gives no quantisation are under ""."""
    models = {}
    for name in sorted(names):  # a whole file comes after its parts, and so wins
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():  # which is a vision model's projector
            models[_SPLIT.sub(r"\1\3", name)] = parts(name)[0]
    found: dict[str, list[str]] = {}
    for model, name in models.items():
        labels = _QUANTISATION.findall(model.upper())
        if labels or "imatrix" not in model.lower():  # which holds the statistics that guided the quantising
            found.setdefault(labels[-1] if labels else "", []).append(name)
    return found
