"""The KIND of `get` and `delete`, in the spellings that kubectl would take."""

from enum import StrEnum

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest


class Kind(StrEnum):
    JOB = "job"
    EXPERIMENT = "experiment"
    TRIAL = "trial"
    LLM_SERVICE_VERSION = "llmserviceversion"
    BENCHMARK = "benchmark"
    BENCHMARK_OPERATOR = "benchmarkoperator"


_SPELLINGS = {
    **{kind.value: kind for kind in Kind},
    **dict.fromkeys(("profilingexperiment", "pe", "tune"), Kind.EXPERIMENT),
    "lsv": Kind.LLM_SERVICE_VERSION,
}


def parse_kind(text: str) -> Kind:
    word = text.lower().partition(".")[0]
    if kind := _SPELLINGS.get(word) or _SPELLINGS.get(word.removesuffix("s")):
        return kind
    hint = ""
    if "/" in text:
        hint = "; the kind comes before the name"
    elif meant := closest(word, Kind):
        hint = f"; did you mean {meant}?"
    raise InvalidInputError(
        f"KIND: {text[:60]!r} must be experiment (or pe), trial, llmserviceversion, benchmark, "
        f"benchmarkoperator or job{hint}"
    )
