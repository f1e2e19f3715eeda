"""Parsers that a name spells out: `regex:PATTERN`, `pairs:KEY` and `jsonl:KEY`.

Each function here checks the text after the colon and returns a reader of logs. Each log is read
by itself, so a number with a unit is given in the base unit, in which any two can be compared.
"""

import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_parsers.amounts import Amount
from trimtab_parsers.pairs import PrintedMetrics, UnreadableError, named_amount
from trimtab_parsers.result import MAX_KEY_LENGTH, MAX_KEYS, NoResultError, Result
from trimtab_parsers.text import json_leaves, json_objects

Reader = Callable[[str], Result]

REGEX_SECONDS = 10.0
_LONGEST_PATTERN = 1000
_PROGRAM = Path(__file__).with_name("_regex_process.py")


def regex(pattern: str) -> Reader:
    """Named groups are the values, and the first is the result. A plain group is `value`."""
    if len(pattern) > _LONGEST_PATTERN:
        raise InvalidInputError(f"shorten the pattern to {_LONGEST_PATTERN} characters")
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"not a regular expression: {error}") from None
    if not compiled.groups:
        raise InvalidInputError(r"put the number in a group, as in regex:took (?P<seconds>\S+) s")
    return partial(_read_regex, pattern, next(iter(compiled.groupindex), "value"))


def _read_regex(pattern: str, key: str, text: str) -> Result:
    try:
        search = subprocess.run(
            [sys.executable, "-I", "-S", _PROGRAM, str(math.ceil(REGEX_SECONDS) + 1)],
            input=json.dumps([pattern, text]).encode(),
            capture_output=True,
            timeout=REGEX_SECONDS,
            check=True,
        )
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
        raise NoResultError(
            f"the pattern needs more than {REGEX_SECONDS:g} s or too much memory on this log; "
            "avoid nested repeats such as (a+)+"
        ) from None
    except OSError as error:
        raise NoResultError(f"cannot start the pattern's process: {error}") from error
    return _from_texts(key, json.loads(search.stdout), "match for the group")


def pairs(key: str) -> Reader:
    """The metrics that `trimtab tune` would read are the values, and `key` is the result."""
    if not (0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()) or "=" in key:
        raise InvalidInputError("name the result, as in pairs:qps for a log with qps=120")
    return partial(_read_pairs, key)


def _read_pairs(key: str, text: str) -> Result:
    printed = PrintedMetrics([key], MAX_KEYS)
    printed.read(text)
    try:
        if printed.amount(key) is None:
            raise _missing(f"name=value pair for {key}", printed.names_like(key))
    except UnreadableError as error:
        raise NoResultError(f"the log has {error}") from None
    return _result(key, printed.amounts())


def jsonl(key: str) -> Reader:
    """Every number in a JSON object is a value, named by its path: `eval.loss`."""
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidInputError('name the result, as in jsonl:qps for a log with {"qps": 120}')
    return partial(_read_jsonl, key)


def _read_jsonl(key: str, text: str) -> Result:
    leaves: dict[str, object] = {}
    broken = ""
    for found in json_objects(text):
        if isinstance(found, str):
            broken = found if f'"{key.rpartition(".")[2]}"' in found else broken
        else:
            leaves |= (new := json_leaves(found))
            broken = "" if key in new else broken
    if broken:
        raise NoResultError(f"the log has no JSON line after {broken[:80]!r}, which is not JSON")
    texts = {
        path: each if isinstance(each, str) else json.dumps(each) for path, each in leaves.items()
    }
    return _from_texts(key, texts, "JSON line with a number at")


def _from_texts(key: str, texts: Mapping[str, str], what: str) -> Result:
    found = {name: amount for name, text in texts.items() if (amount := named_amount(name, text))}
    if key in texts and key not in found:
        raise NoResultError(f"{key} is {texts[key][:100]!r}, not a finite number")
    if key not in found:
        raise _missing(f"{what} {key}", found)
    return _result(key, found)


def _missing(what: str, names: Iterable[str]) -> NoResultError:
    others = ", ".join(name[:40] for name in list(names)[:8])
    return NoResultError(f"the log has no {what}" + (others and f", only for {others}"))


def _result(key: str, amounts: Mapping[str, Amount]) -> Result:
    values = {name: amount.in_base_unit() for name, amount in amounts.items()}
    unit = amounts[key].unit
    notes = [f"{key} is converted from {unit.text} to {unit.base}"] if unit.size != 1 else []
    return Result(key, values[key], values, notes=notes)
