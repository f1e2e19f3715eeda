"""Asks a job that makes no steps what holds its memory, once that is rising steadily.

Such a Python has no thread of ours and never calls us, so only a signal can reach it.
"""

import os
from contextlib import suppress

from trimtab.probe.last_words import CENSUS_SIGNAL
from trimtab_cli.launch.command import held_by
from trimtab_cli.launch.post_mortem.processes import Processes, Python
from trimtab_cli.launch.post_mortem.ranks import Ranks
from trimtab_core import proc
from trimtab_core.growth.curve import Part
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.watch import GrowthWatch

_MAX_REQUESTS = 8


class HolderRequests:
    def __init__(self, processes: Processes, growth: GrowthWatch) -> None:
        self._processes, self._growth = processes, growth
        self._asked: Python | None = None
        self._rank = self._requests = 0

    def look(self) -> None:
        """Passes an answer on, or asks the largest Python again. An answer takes two requests."""
        if self._asked and (holder := self._asked.notes.pop("holder", None)):
            self._growth.add_holder(Part(self._rank), Holder(*holder))
        elif self._growth.lacks_a_holder and self._requests < _MAX_REQUESTS:
            living = self._processes.living()
            largest = max(living, key=lambda each: held_by(each.pid), default=None)
            if largest and largest.notes.get("takes_census") and _may_be_interrupted(largest.pid):
                self._asked, self._rank = largest, Ranks(living).of(largest) or 0
                self._requests += 1
                with suppress(OSError):
                    os.kill(largest.pid, CENSUS_SIGNAL)


def _may_be_interrupted(pid: int) -> bool:
    """It is running or sleeping. A signal would end some other waits, such as `signal.pause`."""
    state = proc.read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
    return state == b"R" or b"nanosleep" in proc.read(f"/proc/{pid}/wchan")
