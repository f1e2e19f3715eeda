"""How a speedup looks as an experiment. Its one parameter lists the settings that a run changes."""

from collections.abc import Mapping
from enum import StrEnum, auto

SPEEDUP = "Speedup"
PARAMETER = "settings"
UNCHANGED = "unchanged"


class Metric(StrEnum):
    THROUGHPUT = auto()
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
