"""From the bytes that a terminal, a container runtime or an editor saved, to plain text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from trimtab._shared.files import encoding_of
from trimtab_optimizer.parsers.result import MAX_KEY_LENGTH

NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"

# NaN counts as a number, so that a run that diverged is not scored by its last good value.
_NUMBER = re.compile(rf"{NUMBER}|[-+]?(?ai:nan|inf|infinity)")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_INVISIBLE = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])"
    r"|[\x00-\x08\x0e-\x1f\x7f\ufeff\ud800-\udfff]"
)
# What `kubectl logs --prefix --timestamps`, Compose, CRI and `mpirun --tag-output` add.
_LINE_PREFIX = re.compile(
    r"^(?:\[pod/[^\]\s]++\] |[a-z][\w.-]{0,80}-\d++ {2,}+\| )?"
    r"(?:\d{4}-\d\d-\d\dT[\d:.]++(?:Z|[-+]\d\d:\d\d)(?: std(?:out|err) F)?(?: |$))?"
    r"(?:\[\d++,\d++\]<std(?:out|err)>:)?",
    re.MULTILINE,
)
# No tool's report has longer lines, and the cap bounds what a pattern can spend on one.
_LONGEST_LINE = 4096
_MOST_DOCUMENTS = 100


def clean(log: bytes | str) -> str:
    """The log without colour codes, byte order marks or line prefixes. Lines end in `\\n`."""
    text = log if isinstance(log, str) else log.decode(encoding_of(log), errors="replace")
    text = re.sub(r"\r*+\n|\r++", "\n", _INVISIBLE.sub("", text))
    return _LINE_PREFIX.sub("", text)


def without_colours(output: bytes) -> str:
    """For a piece of a running program's output, where `clean` is for a whole saved log."""
    return _COLOURS.sub("", output.decode(errors="replace"))


def lines(text: str) -> Iterator[str]:
    """Each line, trimmed and with single spaces, so that column widths do not matter."""
    return (" ".join(line.split()) for line in text.split("\n") if len(line) <= _LONGEST_LINE)


def number(text: str) -> float | None:
    text = text.strip()
    return float(text) if _NUMBER.fullmatch(text) else None


def numbers(cells: Iterable[str]) -> list[float]:
    """The cells as numbers, or nothing if one is not a number."""
    found = []
    for cell in cells:
        if (value := number(cell)) is None:
            return []
        found.append(value)
    return found


def pair(line: str, separator: str) -> tuple[str, float] | None:
    """The name and number of a line such as `name: 1.5`."""
    name, _, text = line.rpartition(separator)
    value = number(text)
    return (name.strip(), value) if name.strip() and value is not None else None


def scaled(value: float, factor: float) -> float:
    """A change of unit without binary rounding's tail: 2.49 thousands are 2490."""
    return float(f"{value * factor:.15g}")


def json_reports(text: str) -> Iterator[dict[str, float]]:
    """The numbers of each JSON object that opens on a line of its own, by their paths."""
    decoder = json.JSONDecoder(parse_int=float)
    for _, start in zip(range(_MOST_DOCUMENTS), re.finditer(r"(?m)^\{$", text), strict=False):
        try:
            yield json_numbers(decoder.raw_decode(text, start.start())[0])
        except (ValueError, RecursionError):
            continue


def json_numbers(node: Any, path: str = "") -> dict[str, float]:
    """Each number by its path, such as `jobs.0.read.iops`. Integers must be read as floats."""
    if len(path) > MAX_KEY_LENGTH:
        return {}
    if isinstance(node, dict | list):
        found: dict[str, float] = {}
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            found |= json_numbers(child, f"{path}.{name}" if path else str(name))
        return found
    value = number(node) if isinstance(node, str) else node
    return {path: value} if isinstance(value, float) else {}
