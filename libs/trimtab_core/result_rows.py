"""Expands a benchmark run's `parseResult` into the series of the gauge `cpe_result_val`."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from trimtab_core.errors import InvalidInputError

# In CPE's order, which decides the outcome.
_REPLACEMENTS = ((" ", "_"), ("(", "_"), ("/", "_per_"), (")", ""), ("%", "_percent"), ("__", "_"))


class ResultRow(NamedTuple):
    key: str
    # CPE's spelling of the label.
    attrbs: str
    value: float


def metric_key(key: str) -> str:
    """A parser's key as CPE writes it in metrics: `Latency(us)` is `latency_us`."""
    key = key.lower()
    for old, new in _REPLACEMENTS:
        key = key.replace(old, new)
    return key


def result_rows(parse_result: str) -> list[ResultRow]:
    """One row for each number, and none for an empty text.

    `attrbs` is empty for a lone number, the index in a list, or a labelled value's sorted
    `name_value` pairs, joined by `_`. Prometheus refuses a repeated series, so of rows with one
    key and `attrbs` the last stands. Whatever is not a finite number is left out. A text that is
    not a JSON object raises `InvalidInputError`.
    """
    try:
        values = json.loads(parse_result or "{}", parse_int=float)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise InvalidInputError("parseResult: not a JSON object; parse the log again")
    rows = {
        (_encodable(metric_key(key)), _encodable(attrbs)): number
        for key, value in values.items()
        for attrbs, number in _points(value)
        if isinstance(number, float) and math.isfinite(number)
    }
    return [ResultRow(key, attrbs, number) for (key, attrbs), number in rows.items()]


def _points(value: Any) -> Iterator[tuple[str, Any]]:
    for index, point in enumerate(value) if isinstance(value, list) else [("", value)]:
        if not isinstance(point, dict):
            yield str(index), point
            continue
        labels = point.get("Labels")
        pairs = sorted(labels.items()) if isinstance(labels, dict) else []
        attrbs = "_".join(f"{name}_{text}" for name, text in pairs).lower()
        yield attrbs or str(index), point.get("Value")


def _encodable(text: str) -> str:
    # JSON can spell half a surrogate pair, which would fail the whole scrape.
    return text.encode(errors="replace").decode()
