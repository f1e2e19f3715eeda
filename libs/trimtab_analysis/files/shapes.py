"""What the records in a JSON trace must hold."""

import math
from collections.abc import Iterable
from typing import Any

# The errors that code raises when it is given JSON of the wrong shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def fault_in(record: Any, *, texts: Iterable[str] = (), numbers: Iterable[str] = ()) -> str:
    """Says what is wrong with a record. Empty if nothing is."""
    if not isinstance(record, dict):
        return f"{record!r:.40} must be an object"
    for name in numbers:
        value = record.get(name)
        if not isinstance(value, int | float) or not -math.inf < value < math.inf:
            return _wanted(record, name, "a finite number")
    for name in texts:
        if not isinstance(record.get(name), str):
            return _wanted(record, name, "text")
    return ""


def _wanted(record: dict[str, Any], name: str, kind: str) -> str:
    if record.get(name) is None:
        return f"{name} is missing"
    return f"{name} is {record[name]!r:.40}, and must be {kind}"
