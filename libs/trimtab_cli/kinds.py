"""The KIND of `get` and `delete`, in the spellings that kubectl would take."""

from trimtab.errors import InvalidInputError

JOB = "job"
EXPERIMENT = "experiment"
TRIAL = "trial"
LLM_SERVICE_VERSION = "llmserviceversion"
BENCHMARK = "benchmark"
BENCHMARK_OPERATOR = "benchmarkoperator"

_SPELLINGS = {
    **{kind: kind for kind in (JOB, EXPERIMENT, TRIAL, LLM_SERVICE_VERSION)},
    **{kind: kind for kind in (BENCHMARK, BENCHMARK_OPERATOR)},
    **dict.fromkeys(("profilingexperiment", "pe", "tune"), EXPERIMENT),
    "lsv": LLM_SERVICE_VERSION,
}


def parse_kind(text: str) -> str:
    word = text.lower().partition(".")[0]
    if kind := _SPELLINGS.get(word) or _SPELLINGS.get(word.removesuffix("s")):
        return kind
    raise InvalidInputError(
        f"KIND: {text[:60]!r} must be {EXPERIMENT} (or pe), {TRIAL}, {LLM_SERVICE_VERSION}, "
        f"{BENCHMARK}, {BENCHMARK_OPERATOR} or {JOB}"
    )
