"""What a parser finds, and CPE's JSON form of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trimtab_core.errors import TrimtabError

MAX_KEYS = 2000
MAX_KEY_LENGTH = 200
MAX_TEXT_BYTES = 2**16
_LONGEST_REASON = 300
# Sums and squares of results must stay finite too.
LARGEST = 1e150

T = TypeVar("T")


class NoResultError(TrimtabError):
    """The log gives no result. The message is the reason to record for the failed run."""


@dataclass(frozen=True)
class Labelled:
    """One point of a series, such as the latency at one message size."""

    labels: Mapping[str, str]
    value: float


Value = float | Labelled | Sequence[float] | Sequence[Labelled]


@dataclass(frozen=True)
class Result:
    """`value`, named `key`, is what runs are ranked by. `values` is all that the log gave.

    `invalid` says why the tool itself rejects the run, if it does. Such a result may be shown, and
    must never win or pass a gate. `notes` say how the result was chosen, where the log has several.
    """

    key: str
    value: float
    values: Mapping[str, Value] = field(default_factory=dict)
    invalid: str = ""
    notes: Sequence[str] = ()

    def plain(self) -> dict[str, Any]:
        """`values` as JSON's types, with a labelled point as `{"Labels", "Value"}`."""
        return {key: _plain(value) for key, value in self.values.items()}

    def text(self, max_bytes: int | None = MAX_TEXT_BYTES) -> str:
        """CPE's `parseResult`. Long series are thinned evenly towards `max_bytes`.

        Thinning keeps every key and each series' last point. `None` keeps every point.
        """
        values = self.plain()
        while True:
            text = json.dumps(values, sort_keys=True, separators=(",", ":"), allow_nan=False)
            longest = max((len(v) for v in values.values() if isinstance(v, list)), default=0)
            if max_bytes is None or len(text) <= max_bytes or longest <= 1:
                return text
            kept = max(1, int(longest * min(0.9, max_bytes / len(text))))
            values = {k: _thinned(v, kept) if isinstance(v, list) else v for k, v in values.items()}


def checked(result: Result) -> Result:
    """The result without the numbers that JSON and statistics cannot take, such as NaN."""
    if not 0 < len(result.key) <= MAX_KEY_LENGTH:
        raise NoResultError(f"the result's name must have 1 to {MAX_KEY_LENGTH} characters")
    if not _usable(result.value):
        raise NoResultError(f"{result.key} is {result.value}, which cannot be ranked")
    values: dict[str, Value] = {}
    for key, value in (result.values or {result.key: result.value}).items():
        fits = len(values) < MAX_KEYS and 0 < len(key) <= MAX_KEY_LENGTH
        if (fits or key == result.key) and (usable := _usable_part(value)) is not None:
            values[str(key)] = usable
    invalid, *notes = (str(text)[:_LONGEST_REASON] for text in (result.invalid, *result.notes))
    return Result(str(result.key), float(result.value), values, invalid, tuple(notes))


def _usable(number: float) -> bool:
    return abs(number) < LARGEST


def _usable_part(value: Any) -> Any:
    if isinstance(value, list | tuple):
        points = (_usable_point(point) for point in value)
        return [point for point in points if point is not None] or None
    return _usable_point(value)


def _usable_point(point: float | Labelled) -> float | Labelled | None:
    if not isinstance(point, Labelled):
        return float(point) if _usable(point) else None
    labels = {str(name): str(text)[:MAX_KEY_LENGTH] for name, text in point.labels.items()}
    return Labelled(labels, float(point.value)) if _usable(point.value) else None


def _plain(value: Value) -> Any:
    if isinstance(value, Labelled):
        return {"Labels": dict(value.labels), "Value": _plain(value.value)}
    if isinstance(value, Sequence):
        return [_plain(point) for point in value]
    # Go writes 1, not 1.0.
    return int(value) if abs(value) < 2**53 and value == int(value) else value


def _thinned(points: list[T], kept: int) -> list[T]:
    if len(points) <= kept:
        return points
    return [points[(index + 1) * len(points) // kept - 1] for index in range(kept)]
