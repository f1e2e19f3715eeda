"""A search's parameters and limits as people type them, and its values as they read them."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from itertools import pairwise

from trimtab_core.errors import InvalidInputError
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Limit, Parameter

TUNE = "Tune"
BENCHMARK = "Benchmark"
# Part of GetExperiment's contract: installed clients take any other length for the last page.
TRIALS_PER_PAGE = 100
# With a price, a trial has it as a metric, and a metric divided by it under this suffix.
PRICE, PER_PRICE = "price", "_per_price"
NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_RANGE = re.compile(rf"({NUMBER}) *\.\. *({NUMBER})(?: *: *(log|{NUMBER}))?")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_LIMIT = re.compile(rf"\s*([^<>=\s][^<>=]*)(<=|>=|<|>)\s*({NUMBER})\s*")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
# A quote opens a text only where a value begins, so that an apostrophe is a plain character.
_LIST_TOKEN = re.compile(rf"\\,|(?<![^,\s\[({{:=]){_QUOTED}|.", re.DOTALL)
_AMOUNT = r"[+-]?[0-9.]{1,30}(?:[eE][+-]?[0-9]{1,3}|(?![eE][+-]?[0-9]))[A-Za-z]{0,3}"
_BROKEN_RANGE = re.compile(rf"[\[({{]?{NUMBER} *\.\.|\.\. *[0-9]|(?:\.\.\.|…)$")
_RANGE_WITH_UNITS = re.compile(r"[\w=-]*?[0-9][0-9.]{0,20}?[A-Za-z%]{0,8} *\.\. *[\w=-]*?[0-9]")
# How other tools write several values. As a parameter's only value, each would leave one trial.
_FOREIGN = re.compile(
    # The lookahead and its backreference make an atomic group, which Python 3.10 lacks.
    rf"{_AMOUNT}(?=((?:(?: *(?:[:;|~…\uff0c\u3001\u2013-]|to) *| +){_AMOUNT})+))\1(?::log)?"
    r"|(?i:[\w.]{0,20}(?:range|choice|interval|uniform|space|randint|log))\(.*\)"
    r"|[\[(][^\[\]()]*[\])]|\{[^{}:=,]*,[^{}:=]*\}"
)
_FORMS = "a list such as 16,32,64 nor a range such as 1..5, 0..1:0.25 or 1e-5..1e-1:log"
_LONGEST_RANGE = 200


def parse_parameter(name: str, text: str) -> Parameter:
    """Reads `16,32,64`, `1..8`, `0..1:0.25`, `0.1..0.9` (continuous) or `1e-5..1e-1:log`."""
    field = f"param {name}: {text[:100]!r}"
    if "..." not in text and (match := _RANGE.fullmatch(text.strip())):
        low, high, how = match.groups()
        if any(re.match(r"0[0-9]", end) for end in (low, high)):
            raise InvalidInputError(f"{field} is a range, which pads nothing; list the values")
        whole = _WHOLE.fullmatch(low) and _WHOLE.fullmatch(high)
        step = how if how not in (None, "log") else "1" if whole else ""
        return Parameter(name=name, low=low, high=high, step=step, log=how == "log")
    parts = split_list(text, f"param {name}")
    quoted = [part for part in parts if re.fullmatch(_QUOTED, part)]
    if any("," in part for part in quoted):
        parts = [part[1:-1] if re.fullmatch(_QUOTED, part) else part for part in parts]
    parameter = Parameter(name=name, choices=[part.replace("\\,", ",") for part in parts])
    if problem := _misreading(parameter, is_escaped="\\," in text):
        raise InvalidInputError(f"{field} {problem}")
    return parameter


def split_list(text: str, field: str) -> list[str]:
    r"""Splits at each comma that is not within brackets or quotes, and is not written `\,`."""
    parts, start, depth, is_guarding = [], 0, 0, False
    for token in _LIST_TOKEN.finditer(text):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}") and depth:
            depth -= 1
            is_guarding = is_guarding and depth > 0
        elif token[0] == "," and depth:
            is_guarding = True
        elif token[0] == ",":
            parts.append(text[start : token.start()].strip())
            start = token.end()
    if is_guarding:
        raise InvalidInputError(
            f"{field}: {text[:100]!r} has a comma in a bracket that is never closed; close it"
        )
    return [*parts, text[start:].strip()]


def switches(parameters: Iterable[Parameter]) -> set[str]:
    """Names the on/off parameters: each value is an option, or empty for no argument at all."""
    return {
        each.name
        for each in parameters
        if "" in each.choices
        and any(each.choices)
        and all(re.match(r"--?[^\W\d]", choice) for choice in each.choices if choice)
    }


def _misreading(parameter: Parameter, *, is_escaped: bool) -> str:
    """Why these choices are probably not what was meant, if they are not."""
    starts = [choice[:_LONGEST_RANGE] for choice in parameter.choices]
    if not all(starts) and not switches([parameter]):
        return f"is neither {_FORMS}; only an on/off flag has an empty value, as in --fast,"
    if any(map(_BROKEN_RANGE.match, starts)):
        return f"is neither {_FORMS}. A range has no unit; put that in the command, as in {{x}}Gi"
    if any(map(_RANGE_WITH_UNITS.match, starts)):
        return "is a range with text or a unit; put that in the command, as in x=1..4 and {x}Gi"
    if any(re.fullmatch(r"[1-9][0-9]{0,2}", a) and b == "000" for a, b in pairwise(starts)):
        return "has digits in groups, and each comma begins a value; write 1000 for 1,000"
    if len(starts) == 1 and not is_escaped and _FOREIGN.fullmatch(starts[0]):
        return f"is one value, and neither {_FORMS}; to pass that text, write it in the command"
    return ""


def parse_limit(text: str, field: str) -> Limit:
    match = _LIMIT.fullmatch(text)
    if match is None or not math.isfinite(float(match[3])):
        raise InvalidInputError(
            f"{field}: {text[:100]!r} must be like 'p99_ms<=50' or 'accuracy>=0.9', "
            "in quotes if a shell reads it"
        )
    return Limit(metric=match[1].rstrip(), comparison=match[2], bound=float(match[3]))


def parse_command(text: str, field: str) -> list[str]:
    """Splits a command as a shell would. What only a shell could do is refused."""
    text = text.replace("\\\n", "").strip()
    if found := re.search(r"[|&;<>`$]", re.sub(rf"\\.|{_QUOTED}", "", text)):
        raise InvalidInputError(
            f"{field}: no shell is involved, so {found[0]} would be passed on as it is; put it in "
            "quotes, let your own shell expand it, or begin with sh -c"
        )
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InvalidInputError(f"{field}: it is not a command: {error}") from None
    words = [os.path.expanduser(w) if w.startswith("~/") else w for w in words]  # noqa: PTH111
    return ["env", *words] if words and re.match(r"[A-Za-z_]\w*=", words[0]) else words


def parse_assignments(texts: Iterable[str], field: str, example: str) -> dict[str, str]:
    """Reads texts of the form NAME=VALUE."""
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name.strip() and equals):
            raise InvalidInputError(f"{field}: {text[:100]!r} must be like {example}")
        if name.strip() in found:
            raise InvalidInputError(f"{field}: {name.strip()} is given twice; keep one")
        found[name.strip()] = value
    return found


def format_limit(limit: Limit) -> str:
    return f"{limit.metric}{limit.comparison}{limit.bound:.15g}"


def watched_metrics(spec: ExperimentSpec) -> list[str]:
    """The metrics of the objectives and then of the limits, each once."""
    names = [each.metric for each in spec.objectives] + [each.metric for each in spec.limits]
    return list(dict.fromkeys(names))


def typed_values(kind: str, values: Mapping[str, str]) -> dict[str, str | int | float]:
    """A trial's values for JSON: numbers where `tune` was given them, and a manifest's as text."""
    return {name: _natural(text) if kind == TUNE else text for name, text in values.items()}


def _natural(text: str) -> str | int | float:
    match = _PLAIN_NUMBER.fullmatch(text)
    if match is None:
        return text
    return float(text) if match[2] or match[3] else int(text)
