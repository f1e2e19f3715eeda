"""The five trace switches, under ClusterD's names."""

from collections.abc import Iterable

from trimtab.errors import InvalidInputError

COMMUNICATION = "CommunicationOperator"
STEP = "Step"
CHECKPOINT = "SaveCheckpoint"
FORWARD = "FP"
DATA_LOADER = "DataLoader"
SWITCHES = (COMMUNICATION, STEP, CHECKPOINT, FORWARD, DATA_LOADER)

AUTO_TRACE_VARIABLE = "TRIMTAB_AUTO_TRACE"

_BY_SPELLING = {
    **{name.lower(): name for name in SWITCHES},
    "communication": COMMUNICATION,
    "checkpoint": CHECKPOINT,
    "forward": FORWARD,
}


def switch_names(spellings: Iterable[str]) -> list[str]:
    """The switches meant, in their fixed order. No spelling at all means all five."""
    meant = set()
    for spelling in spellings:
        name = _BY_SPELLING.get(spelling.strip().lower().replace("_", "").replace("-", ""))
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
