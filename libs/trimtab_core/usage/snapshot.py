"""One look at a process tree, through the counters that cost next to nothing to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trimtab_core import proc

# A change of memory below this is not worth a closer look.
NOTABLE_BYTES = 4 * 2**20


class Activity(NamedTuple):
    """Running totals in bytes, for a tree's processes and those that they have waited for."""

    # A page for each minor page fault.
    faulted: int = 0
    # Passed to `write` and its like, whatever the file.
    written: int = 0
    # Bound for a disk, through `write` or through a mapping.
    dirtied: int = 0

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True)
class Snapshot:
    # By pid, parents before their children.
    processes: Mapping[int, proc.Process]
    activity: Activity
    machine: proc.Machine
    # Changes whenever a process is waited for, even one that was never seen alive.
    reaped_faults: int = 0
