"""How a speedup looks as an experiment. Its one parameter lists the settings that a run changes."""

from collections.abc import Mapping
from enum import StrEnum, auto

SPEEDUP = "Speedup"
PARAMETER = "settings"
UNCHANGED = "unchanged"
# A whole run may need more memory than a short trial did, and two like runs differ a little.
_HEADROOM, _NOISE = 1.1, 1.03


class Metric(StrEnum):
    THROUGHPUT = auto()
    # Half the width of the throughput's 95% interval within the run, as a share of it.
    MARGIN = auto()
    # All the steps that the run made.
    STEPS = auto()
    # The mean over the run's last steps, if the job's loss was seen.
    LOSS = auto()


def describe(changes: Mapping[str, str]) -> str:
    """Such as "num_workers=2 threads=1". Equal changes give equal texts."""
    return " ".join(f"{name}={changes[name]}" for name in sorted(changes)) or UNCHANGED


def changes_in(description: str) -> dict[str, str]:
    parts = (word.partition("=") for word in description.split())
    return {name: value for name, equals, value in parts if equals}


def fits(peak_bytes: int, baseline_bytes: int, limit_bytes: int) -> bool:
    """Whether a changed job leaves room below the limit, or needs no more than it did unchanged."""
    return not limit_bytes or peak_bytes <= max(limit_bytes / _HEADROOM, baseline_bytes * _NOISE)
