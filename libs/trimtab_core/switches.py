"""The five trace switches, under ClusterD's names."""

import json
import os
from collections.abc import Iterable

from trimtab_core.errors import InvalidInputError

COMMUNICATION = "CommunicationOperator"
STEP = "Step"
CHECKPOINT = "SaveCheckpoint"
FORWARD = "FP"
DATA_LOADER = "DataLoader"
SWITCHES = (COMMUNICATION, STEP, CHECKPOINT, FORWARD, DATA_LOADER)

AUTO_TRACE_VARIABLE = "TRIMTAB_AUTO_TRACE"
NO = ("0", "false", "no", "off")
MAX_CHOSEN_RANKS = 4096
MAX_CAPTURE_STEPS = 1000

_BY_SPELLING = {
    **{name.lower(): name for name in SWITCHES},
    "communication": COMMUNICATION,
    "checkpoint": CHECKPOINT,
    "forward": FORWARD,
}


def is_disabled() -> bool:
    return os.environ.get("TRIMTAB_DISABLED", "").lower() not in ("", *NO)


def switch_names(spellings: Iterable[str]) -> list[str]:
    """The switches meant, in their fixed order. No spelling at all means all five."""
    meant = set()
    for spelling in spellings:
        name = _meant_by(spelling)
        if name is None:
            raise InvalidInputError(
                f"switches: {spelling[:80]!r} is not a switch; choose from {', '.join(SWITCHES)}"
            )
        meant.add(name)
    return [name for name in SWITCHES if name in meant or not meant]


def is_on(value: str, switch: str) -> bool:
    """Read a value as ClusterD's messages and its mounted file hold it."""
    if value.lower() not in ("on", "off", ""):
        raise InvalidInputError(f"{switch}: {value[:80]!r} must be on or off")
    return value.lower() == "on"


def switch_values(document: bytes, *, skip_unknown: bool = False) -> dict[str, bool]:
    """The switches that a `profilingSwitch` file names."""
    try:
        given = json.loads(document)
    except (ValueError, RecursionError):
        given = None
    if isinstance(given, dict) and skip_unknown:
        given = {name: value for name, value in given.items() if _meant_by(name)}
    if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
        raise InvalidInputError('profilingSwitch: must be JSON such as {"Step": "on", "FP": "off"}')
    return {switch_names([name])[0]: is_on(text.strip(), name[:80]) for name, text in given.items()}


def _meant_by(spelling: str) -> str | None:
    return _BY_SPELLING.get(spelling.strip().lower().replace("_", "").replace("-", ""))
