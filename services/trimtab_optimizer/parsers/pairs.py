"""Finds `name=value` in whatever a program prints."""

import re

from trimtab._shared.terms import NUMBER
from trimtab._shared.trials import LOGGED_PREFIX

METRIC_NAME = r"[^\W\d][\w./@-]{0,99}"

# A comma ends a value unless a digit follows: 1,234 must not be read as 1.
_PAIR = re.compile(
    rf"(?<![\w./@-])({METRIC_NAME}) ?= ?((?:[^\s,;|=)\]}}'\"]|,(?=\d)){{1,64}}+)(?!=)"
)
_LOGGED = re.compile(rf"{LOGGED_PREFIX}(.*)")
_LOGGED_PAIR = re.compile(rf'"({METRIC_NAME})": ([\w.+-]{{1,64}})')
_NUMBER = re.compile(NUMBER)
# Sums and squares of metrics must stay finite too.
_LARGEST = 1e150


def printed_pairs(text: str) -> list[tuple[str, str]]:
    """Each name with the text of its value, in order."""
    return _PAIR.findall(text)


def logged_pairs(text: str) -> list[tuple[str, str]]:
    """The same, from the lines that `job.log` writes."""
    return [pair for line in _LOGGED.findall(text) for pair in _LOGGED_PAIR.findall(line)]


def pair_number(text: str) -> float | None:
    """The value as a finite number, if it is one."""
    text = text.strip()
    # The full stop of a sentence.
    text = text[:-1] if text.count(".") > 1 and text.endswith(".") else text
    return float(text) if _NUMBER.fullmatch(text) and abs(float(text)) < _LARGEST else None
