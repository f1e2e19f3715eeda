"""Parsers that a name spells out: `regex:PATTERN`, `pairs:KEY` and `jsonl:KEY`.

Each function here checks the text after the colon and returns a reader of logs.
"""

import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from trimtab.errors import InvalidInputError
from trimtab_optimizer.parsers.pairs import METRIC_NAME, pair_number, printed_pairs
from trimtab_optimizer.parsers.result import MAX_KEY_LENGTH, NoResultError, Result
from trimtab_optimizer.parsers.text import json_numbers

Reader = Callable[[str], Result]

REGEX_SECONDS = 10.0
_LONGEST_PATTERN = 1000
_SEARCH = Path(__file__).with_name("_search.py")


def regex(pattern: str, seconds: float = REGEX_SECONDS) -> Reader:
    """Named groups are the values, and the first is the result. A plain group is `value`."""
    if len(pattern) > _LONGEST_PATTERN:
        raise InvalidInputError(f"shorten the pattern to {_LONGEST_PATTERN} characters")
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"not a regular expression: {error}") from None
    if not compiled.groups:
        raise InvalidInputError(r"put the number in a group, as in regex:took (?P<seconds>\S+) s")
    return partial(_read_regex, pattern, next(iter(compiled.groupindex), "value"), seconds)


def _read_regex(pattern: str, key: str, seconds: float, text: str) -> Result:
    try:
        search = subprocess.run(
            [sys.executable, "-I", "-S", _SEARCH, str(math.ceil(seconds) + 1)],
            input=json.dumps([pattern, text]).encode(),
            capture_output=True,
            timeout=seconds,
            check=True,
        )
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
        raise NoResultError(
            f"the pattern needs more than {seconds:g} s or too much memory on this log; "
            "avoid nested repeats such as (a+)+"
        ) from None
    except OSError as error:
        raise NoResultError(f"cannot start the pattern's process: {error}") from error
    return _from_texts(key, json.loads(search.stdout), "match for the group")


def pairs(key: str) -> Reader:
    """Every `name=number` is a value, and `key` is the result."""
    if not re.fullmatch(METRIC_NAME, key):
        raise InvalidInputError("name the result, as in pairs:qps for a log with qps=120")
    return lambda text: _from_texts(key, dict(printed_pairs(text)), "name=value pair for")


def _from_texts(key: str, texts: Mapping[str, str], what: str) -> Result:
    values = {name: v for name, text in texts.items() if (v := pair_number(text)) is not None}
    if key in texts and key not in values:
        raise NoResultError(f"{key} is {texts[key]!r}, not a finite number")
    return _chosen(key, values, what)


def jsonl(key: str) -> Reader:
    """Every number in an object that ends a line is a value, named by its path: `eval.loss`."""
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidInputError('name the result, as in jsonl:qps for a log with {"qps": 120}')
    return partial(_read_jsonl, key)


def _read_jsonl(key: str, text: str) -> Result:
    values: dict[str, float] = {}
    for line in text.split("\n"):
        if (start := line.find("{")) < 0:
            continue
        try:
            values |= json_numbers(json.loads(line[start:], parse_int=float))
        except (ValueError, RecursionError):
            continue
    return _chosen(key, values, "JSON line with a number at")


def _chosen(key: str, values: dict[str, float], what: str) -> Result:
    if key not in values:
        others = ", ".join(name[:40] for name in list(values)[:8])
        raise NoResultError(f"the log has no {what} {key}" + (others and f", only for {others}"))
    return Result(key, values[key], values)
