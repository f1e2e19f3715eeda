"""The name that the runs of a recurring job share, when a scheduler stamps each run's name."""

import re
from functools import lru_cache

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import DEFAULT_NAMESPACE, full_name

# What schedulers append: a date with or without a time, a long serial number, or "run 12".
_STAMP = re.compile(
    r"[-_.](?:\d{4}[-_.]\d\d[-_.]\d\d(?:[-_.Tt]\d\d){0,3}|\d{8}[Tt]\d{4,6}|\d{6,}"
    r"(?:[-_.]\d{2,6})?|run[-_.]?\d+)\Z"
)


@lru_cache(maxsize=2**12)
def recurring_name(namespace: str, name: str) -> str:
    """NAMESPACE/NAME without the stamp of one run. Empty if that is not a job's name."""
    try:
        full_name(f"{namespace or DEFAULT_NAMESPACE}/{name}")
    except InvalidInputError:
        return ""
    # One stamp at a time: a pattern that repeated would backtrack without end.
    while (stamp := _STAMP.search(name)) and name[: stamp.start()].strip():
        name = name[: stamp.start()].rstrip()
    return f"{namespace or DEFAULT_NAMESPACE}/{name}"
