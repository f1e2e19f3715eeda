"""How good or bad each state is, which decides its colour in a terminal and on a page."""

from enum import StrEnum

from trimtab_core.states import RunState


class Tone(StrEnum):
    """The values are classes in the pages' style sheet."""

    GOOD = "good"
    BAD = "bad"
    WARN = "warn"
    LIVE = "live"
    QUIET = "quiet"


# Runs, diagnoses, experiments, trials, comparisons, switches and services share these words.
_TONES = {
    **dict.fromkeys(("succeeded", "healthy", "recovered", "faster", "on"), Tone.GOOD),
    **dict.fromkeys(("failed", "oom_killed", "lost", "slower", "unhealthy", "down"), Tone.BAD),
    **dict.fromkeys(("paused", "suspended", "stopping", "slow", "tracing"), Tone.WARN),
    "running": Tone.LIVE,
}


def tone(state: str) -> Tone:
    return _TONES.get(state, Tone.QUIET)


def state_label(state: str) -> str:
    """The state as a page's badge. A terminal shows the state itself, which scripts look for."""
    return "Out of memory" if state == RunState.OOM_KILLED else state.capitalize()
