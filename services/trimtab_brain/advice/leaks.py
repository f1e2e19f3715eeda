"""What becomes of advice when a job leaks memory.

A leaking run's peak shows how long it ran, and not what the job needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trimtab_brain.advice.history import RoleUse, Use
from trimtab_core.states import RunState
from trimtab_core.units import format_bytes, format_seconds

# Reads the rate of one kind of memory's leak.
Rate = Callable[[RoleUse], float]

# A run without the leak shows that it is mended if it lasted this share of the leaking one.
_LONG_ENOUGH = 0.1


@dataclass(frozen=True)
class Leak:
    """A leak that no later run has shown to be mended."""

    bytes_per_hour: float
    # The longest run that had it, if all that had it succeeded. Otherwise no size is safe.
    survived_seconds: float | None

    def explained(self, subject: str) -> str:
        fault = (
            f"{subject} leaks {format_bytes(self.bytes_per_hour)} an hour. Mend the leak: "
            "`trimtab diagnose` shows it."
        )
        if self.survived_seconds is None:
            return f"{fault} No size is advised, since the job would outgrow any."
        return (
            f"{fault} Until then, the size holds only for a run of up to "
            f"{format_seconds(self.survived_seconds)}; a longer one will outgrow it."
        )


def standing_leak(uses: Sequence[Use], command: str, rate: Rate) -> Leak | None:
    """`uses` are oldest first. Runs of other commands count only if none of `command` can tell."""
    telling = [(r, u) for r, u in uses if rate(u) or r.state == RunState.SUCCEEDED or r.is_long]
    leaking: list[Use] = []
    for run, use in [(r, u) for r, u in telling if not r.ran_other_than(command)] or telling:
        if rate(use):
            leaking.append((run, use))
        elif leaking and run.seconds >= _LONG_ENOUGH * leaking[-1][0].seconds:
            leaking = []
    if not leaking:
        return None
    survived = all(run.state == RunState.SUCCEEDED for run, _ in leaking)
    return Leak(rate(leaking[-1][1]), max(r.seconds for r, _ in leaking) if survived else None)


def fit_for_sizing(uses: Sequence[Use], leak: Leak | None, rate: Rate) -> list[Use]:
    if leak is None:
        return [(run, use) for run, use in uses if not rate(use)]
    if leak.survived_seconds is None:
        return []
    return [(run, use) for run, use in uses if not rate(use) or run.state == RunState.SUCCEEDED]
