"""What the grammar and the parser agree on about arguments that are not written as JSON."""

import re
from typing import Any

from gpucore.llm.schemas import Schema, Shape, shapes

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# llguidance knows formats only within JSON, so a string of any other format is written as that.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uuid4": r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:(//[A-Za-z0-9.-]+(:[0-9]+)?(/URL*)?|[A-Za-z0-9]URL*)(#URL*)?".replace(
        "URL", r"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
    ),
}
WORDS = {"null": ("null", "None"), "boolean": ("true", "True", "false", "False")}
BARE = {kind: re.compile("|".join(words)) for kind, words in WORDS.items()} | {
    "integer": re.compile(r"-?(0|[1-9][0-9]{0,99})"),
    "number": re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?"),
}


def is_text(shape: Shape) -> bool:
    """Whether it is a string that can be written with no quotes or escapes."""
    if shape.kind == "const":
        return isinstance(shape.schema["const"], str)
    return shape.kind == "string" and shape.schema.get("format", "date") in FORMATS


def raw_shapes(schema: Schema, root: dict[str, Any]) -> list[Shape]:
    """The shapes of an argument whose strings need no quotes. It has none if they could be taken for other values.

    Such a text is a string, unless it reads as one of the other shapes. So those must allow all that does.
    """
    found = shapes(schema, root)
    others = [shape for shape in found if not is_text(shape)]
    if len(others) == len(found):
        return []
    any_text = Shape("string", {}) in found
    plain = all(
        shape.kind == "null" or (any_text and not shape.schema and shape.kind != "intricate") for shape in others
    )
    return found if plain else []


def parameter_schema(parameters: dict[str, Any], name: str) -> Schema:
    """Of one argument of a tool whose parameters have a single shape."""
    schema = shapes(unwrapped(parameters), parameters)[0].schema
    found: Schema = schema.get("properties", {}).get(name, schema.get("additionalProperties", True))
    return found


def unwrapped(parameters: dict[str, Any]) -> dict[str, Any]:
    """pydantic gives a recursive model as a mere reference."""
    return {key: value for key, value in parameters.items() if key != "type" or "$ref" not in parameters}
