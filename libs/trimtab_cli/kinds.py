"""The KIND of `get` and `delete`, in the spellings that kubectl would take."""

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest

JOB = "job"
EXPERIMENT = "experiment"
TRIAL = "trial"
LLM_SERVICE_VERSION = "llmserviceversion"
BENCHMARK = "benchmark"
BENCHMARK_OPERATOR = "benchmarkoperator"
KINDS = (JOB, EXPERIMENT, TRIAL, LLM_SERVICE_VERSION, BENCHMARK, BENCHMARK_OPERATOR)

_SPELLINGS = {
    **{kind: kind for kind in KINDS},
    **dict.fromkeys(("profilingexperiment", "pe", "tune"), EXPERIMENT),
    "lsv": LLM_SERVICE_VERSION,
}


def parse_kind(text: str) -> str:
    word = text.lower().partition(".")[0]
    if kind := _SPELLINGS.get(word) or _SPELLINGS.get(word.removesuffix("s")):
        return kind
    hint = ""
    if "/" in text:
        hint = "; the kind comes before the name"
    elif meant := closest(word, KINDS):
        hint = f"; did you mean {meant}?"
    raise InvalidInputError(
        f"KIND: {text[:60]!r} must be {EXPERIMENT} (or pe), {TRIAL}, {LLM_SERVICE_VERSION}, "
        f"{BENCHMARK}, {BENCHMARK_OPERATOR} or {JOB}{hint}"
    )
