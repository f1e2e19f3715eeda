"""Checks Trimtab against outside cases: `make conformance CASES=DIR`.

Each other module here covers one kind of case. It has a function `cases(folder)` that yields a
`Case` for each one that it finds in the folder, and none if that kind is absent.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    # Raises, saying what differs, unless the case holds. Called before the next case is asked for.
    check: Callable[[], None]
