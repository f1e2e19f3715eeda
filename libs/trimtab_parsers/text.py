"""From the bytes that a terminal, a container runtime or an editor saved, to plain text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from trimtab_core.files import encoding_of
from trimtab_parsers.result import MAX_KEY_LENGTH

NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"

# NaN counts as a number, so that a run that diverged is not scored by its last good value.
_NUMBER = re.compile(rf"{NUMBER}|[-+]?(?ai:nan|inf|infinity)")
_INVISIBLE = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])"
    r"|[\x00-\x08\x0e-\x1f\x7f\ufeff\ud800-\udfff]"
)
# What `kubectl logs --prefix --timestamps`, Compose, CRI and `mpirun --tag-output` add.
_LINE_PREFIX = re.compile(
    r"^(?:\[pod/[^\]\s]++\] |[a-z][\w.-]{0,80}-\d++ {2,}+\| )?"
    r"(?:\d{4}-\d\d-\d\dT[\d:.]++(?:Z|[-+]\d\d:\d\d)(?: std(?:out|err) F)?(?: |$))?"
    r"(?:\[(?:[\w.-]++@)?\d++,\d++\]<std(?:out|err)>:)?",
    re.MULTILINE,
)
# What `srun --label`, `torchrun --tee` and MPICH's `-prepend-rank` add. A user's own pattern may
# look for these, so only the built-in parsers lose them. iperf3's `[101] 0.00-1.00` is no tag.
_RANK_TAG = re.compile(
    r"(?: *+\d++:(?: |$))?(?:\[[a-z_]++\d++\]: ?){0,2}(?:\[\d++\] (?! *+[\d.]++-[\d.]++ ))?"
)
# No tool's report has longer lines, and the cap bounds what a pattern can spend on one.
_LONGEST_LINE = 4096
_OBJECT_START = re.compile(r'\{\s*+"')
_MOST_BROKEN_OBJECTS = 20


def clean(log: bytes | str) -> str:
    """The log without colour codes, byte order marks or line prefixes. Lines end in `\\n`."""
    text = log if isinstance(log, str) else log.decode(encoding_of(log), errors="replace")
    text = re.sub(r"\r*+\n|\r++", "\n", _INVISIBLE.sub("", text))
    return _LINE_PREFIX.sub("", text)


def without_colours(output: bytes) -> str:
    """For a piece of a running program's output, where `clean` is for a whole saved log."""
    return _INVISIBLE.sub("", output.decode(errors="replace"))


def lines(text: str) -> Iterator[str]:
    """Each line, trimmed and with single spaces, so that column widths do not matter."""
    return (" ".join(line.split()) for line in _untagged(text) if len(line) <= _LONGEST_LINE)


def _untagged(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        tag = _RANK_TAG.match(line)
        yield line[tag.end() :] if tag else line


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


def json_objects(text: str) -> Iterator[dict[str, Any] | str]:
    """Each JSON object, whether within a line or indented over many, with all numbers as floats.

    Text that opens like an object and is none comes as it is.
    """
    block: list[str] = []
    for line in _untagged(text):
        if block and line[:1] in (" ", "\t", "", "}", "]"):
            block.append(line)
            if line.rstrip() == "}":
                yield from _objects_in("\n".join(block))
                block = []
        elif line.rstrip().endswith("{") and not _OBJECT_START.search(line):
            block = ["{"]
        elif "{" in line:
            yield from _objects_in(line)
    yield from _objects_in("\n".join(block))


def _objects_in(text: str) -> Iterator[dict[str, Any] | str]:
    decoder, position, broken = json.JSONDecoder(parse_int=float), 0, 0
    while broken < _MOST_BROKEN_OBJECTS and (start := _OBJECT_START.search(text, position)):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            position, broken = max(start.end(), getattr(error, "pos", len(text))), broken + 1
            yield text[start.start() : position + 40]
        else:
            yield document


def json_leaves(node: Any, path: str = "") -> dict[str, Any]:
    """Each number, text, truth value or null by its path, such as `jobs.0.read.iops`."""
    if len(path) > MAX_KEY_LENGTH:
        return {}
    if not isinstance(node, dict | list):
        return {path: node}
    found: dict[str, Any] = {}
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        found |= json_leaves(child, f"{path}.{name}" if path else str(name))
    return found


def json_numbers(node: Any) -> dict[str, float]:
    return {path: leaf for path, leaf in json_leaves(node).items() if isinstance(leaf, float)}
