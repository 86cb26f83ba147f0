"""Rewrites a schema where llguidance would allow values that readers refuse."""

import json
import math
from typing import Any

from gpucore.llm.chat.argument_shapes import FORMATS
from gpucore.llm.schemas import EXACT, subschemas

_BOUNDS = {"minimum": 1, "maximum": -1, "exclusiveMinimum": 1, "exclusiveMaximum": -1}
_OWN_FORMATS = "date", "time", "date-time", "uuid4"  # llguidance allows leap seconds and 2023-02-29, and lacks the last


def has_open_object(schema: dict[str, Any]) -> bool:
    """Whether any object in it has rules for some keys, and allows others."""
    return any(
        (each.get("properties") or each.get("patternProperties")) and each.get("additionalProperties") is not False
        for each in subschemas(schema)
    )


def tightened(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy for llguidance, whose dates exist, and whose numbers still fit once rounded to float64."""
    tight: dict[str, Any] = json.loads(json.dumps(schema))
    for each in list(subschemas(tight)):
        if each.get("format") in _OWN_FORMATS and isinstance(each.get("allOf", []), list):
            each["allOf"] = [*each.get("allOf", []), {"pattern": f"^({FORMATS[each.pop('format')]})$"}]
        for keyword, inward in _BOUNDS.items():
            _tighten(each, keyword, inward)
    return tight


def _tighten(schema: dict[str, Any], keyword: str, inward: int) -> None:
    """One bound of a range. `inward` is the sign of a step from there into the range."""
    bound: Any = schema.get(keyword)
    if type(bound) not in (int, float):
        return
    if bound * inward < -EXACT:
        bound = schema[keyword] = -inward * EXACT
    if abs(bound) >= EXACT or schema.get("type") == "integer":
        return
    if keyword.startswith("exclusive"):  # 0.99999999999999999999 would be read as 1
        bound = schema[keyword] = bound + inward * max(math.ulp(bound), 1e-30)
    # llguidance leaves out the numbers that a bound starts with, such as 0.9 for a maximum of 0.95.
    whole, _, digits = repr(bound).partition(".")
    if bound * inward < 0 and len(digits) > 1 and digits.isdigit() and isinstance(schema.get("allOf", []), list):
        starts = [float(f"{whole}.{digits[:count]}") for count in range(1, min(len(digits), 7))]
        schema["allOf"] = [*schema.get("allOf", []), {"anyOf": [{keyword: schema.pop(keyword)}, {"enum": starts}]}]
