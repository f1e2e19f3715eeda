"""A search's parameters and limits as people type them, and its values as they read them."""

import math
import re
from collections.abc import Mapping

from trimtab.errors import InvalidInputError
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Limit, Parameter

TUNE = "Tune"
BENCHMARK = "Benchmark"
# Part of GetExperiment's contract: installed clients take any other length for the last page.
TRIALS_PER_PAGE = 100
NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_RANGE = re.compile(rf"({NUMBER}) *\.\. *({NUMBER})(?: *: *(log|{NUMBER}))?")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_LIMIT = re.compile(rf"\s*([^<>=\s]+)\s*(<=|>=|<|>)\s*({NUMBER})\s*")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_UNESCAPED_COMMA = re.compile(r"(?<!\\),")


def parse_parameter(name: str, text: str) -> Parameter:
    """`16,32,64`, `1..8`, `0..1:0.25`, `0.1..0.9` (continuous) or `1e-5..1e-1:log`."""
    if "..." not in text and (match := _RANGE.fullmatch(text.strip())):
        low, high, how = match.groups()
        whole = _WHOLE.fullmatch(low) and _WHOLE.fullmatch(high)
        step = how if how not in (None, "log") else "1" if whole else ""
        return Parameter(name=name, low=low, high=high, step=step, log=how == "log")
    choices = [part.strip().replace("\\,", ",") for part in _UNESCAPED_COMMA.split(text)]
    if not all(choices) or any(re.match(rf"{NUMBER} *\.\.|\.\. *[0-9]", c) for c in choices):
        raise InvalidInputError(
            f"param {name}: {text[:100]!r} is neither a list such as 16,32,64 nor a range such "
            "as 1..8, 0..1:0.25 or 1e-5..1e-1:log"
        )
    return Parameter(name=name, choices=choices)


def parse_limit(text: str, field: str) -> Limit:
    match = _LIMIT.fullmatch(text)
    if match is None or not math.isfinite(float(match[3])):
        raise InvalidInputError(
            f"{field}: {text[:100]!r} must be like 'p99_ms<=50' or 'accuracy>=0.9', "
            "in quotes if a shell reads it"
        )
    return Limit(metric=match[1], comparison=match[2], bound=float(match[3]))


def format_limit(limit: Limit) -> str:
    return f"{limit.metric}{limit.comparison}{limit.bound:.15g}"


def watched_metrics(spec: ExperimentSpec) -> list[str]:
    """Those of the objectives and then of the limits, each once."""
    names = [each.metric for each in spec.objectives] + [each.metric for each in spec.limits]
    return list(dict.fromkeys(names))


def typed_values(kind: str, values: Mapping[str, str]) -> dict[str, str | int | float]:
    """Values for JSON. Those of `tune` were typed as numbers; a manifest's are always text."""
    return {name: _natural(text) if kind == TUNE else text for name, text in values.items()}


def _natural(text: str) -> str | int | float:
    match = _PLAIN_NUMBER.fullmatch(text)
    if match is None:
        return text
    return float(text) if match[2] or match[3] else int(text)
