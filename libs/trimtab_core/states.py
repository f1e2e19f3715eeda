"""The words with which the collector's messages describe runs, diagnoses and findings.

The messages hold them as text. A member compares equal to its text, and prints as it.
"""

from enum import Enum


class _TextEnum(str, Enum):
    """Stands in for `StrEnum`, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)


class RunState(_TextEnum):
    """The state of a run, and of each of its members."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    OOM_KILLED = "oom_killed"
    # It stopped reporting, and never said how it ended.
    LOST = "lost"
    # A cluster has taken its pods away until further notice. It resumes as its next attempt.
    SUSPENDED = "suspended"


class DiagnosisState(_TextEnum):
    TRACING = "tracing"
    SLOW = "slow"
    HEALTHY = "healthy"
    RECOVERED = "recovered"
    # It was still slow when its run ended, or when a later diagnosis took its place.
    ENDED = "ended"
    # Steps have grown, and nothing is at fault.
    CHANGED = "changed"
    # There is too little to judge by.
    UNKNOWN = "unknown"


class Trigger(_TextEnum):
    """What began a diagnosis. docs/diagnosis.md gives the threshold of each."""

    OPENING = "opening"
    SUDDEN = "sudden"
    CREEPING = "creeping"
    EARLIER_RUNS = "earlier_runs"
    LAGGING = "lagging"
    CHECKPOINTS = "checkpoints"
    HANG = "hang"
    PROFILE = "profile"
    MEMORY = "memory"
    # Somebody asked, and the answer was worked out for them.
    REQUEST = "request"


class CauseName(_TextEnum):
    """The causes that code outside the analysis acts on.

    A finding may name others: a cause in `trimtab_analysis.causes` needs no entry here.
    """

    CRASH = "crash"
    OUT_OF_MEMORY = "out_of_memory"
    PREEMPTED = "preempted"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    TOKEN_REFUSED = "token_refused"
    HANG = "hang"
    MEMORY_GROWTH = "memory_growth"
    UNEXPLAINED = "unexplained"
    USER_CODE = "user_code"
    DATA_LOADER = "data_loader"
    HOST_CONTENTION = "host_contention"


# The causes that say what ended a run.
ENDINGS = frozenset(
    {
        CauseName.CRASH,
        CauseName.OUT_OF_MEMORY,
        CauseName.PREEMPTED,
        CauseName.TIMED_OUT,
        CauseName.CANCELLED,
        CauseName.INTERRUPTED,
        CauseName.TOKEN_REFUSED,
    }
)
# The causes whose findings' `slowdown` is no ratio of speeds, and so is never shown.
NOT_SLOWDOWNS = ENDINGS | {CauseName.HANG, CauseName.MEMORY_GROWTH}


class Fact(_TextEnum):
    """The names in a run's setup, in the order in which a diff lists them."""

    COMMIT = "commit"
    ARGUMENTS = "arguments"
    TUNED = "tuned settings"
    DEBUG_MODES = "debug modes"
    PARAMETERS = "parameters"
    RANKS = "ranks"
    HOSTS = "hosts"
    CPUS = "CPUs"
    GPUS = "GPUs"
    PYTHON = "python"
    # Each of these two is followed by a space and a name.
    VARIABLE = "variable"
    PACKAGE = "package"
