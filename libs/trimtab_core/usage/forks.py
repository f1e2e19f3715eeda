"""Counts a tree's anonymous memory, with the pages that forks still share counted once."""

from collections import defaultdict
from collections.abc import Sequence

from trimtab_core import proc
from trimtab_core.usage.snapshot import Snapshot


class AnonymousMemory:
    """Only forks of one program can share such pages, so no other process is looked at closely.

    The oldest of each family counts in full, and each of the others for what it adds.
    """

    def __init__(self) -> None:
        self.bytes = 0
        # By how much `bytes` may be short: a page that a fork copies shows only as a page fault.
        self.may_have_grown = 0
        # Each is the processes that were forked from one program, oldest first.
        self._families: list[list[proc.Process]] = []
        # For each fork, the bytes that are counted for the rest of its family already.
        self._inherited: dict[tuple[int, int], int] = {}
        self._last: dict[int, proc.Process] = {}

    def update(self, now: Snapshot) -> None:
        """Estimates from the cheap counters, taking a new fork to share all that it can."""
        by_image = defaultdict(list)
        for process in now.processes.values():
            if process.private_bytes:
                by_image[process.image].append(process)
        self._families = list(by_image.values())
        shared = {}
        for oldest, *forks in self._families:
            for fork in forks:
                inherited = min(fork.private_bytes, oldest.private_bytes)
                shared[_key(fork)] = self._inherited.get(_key(fork), inherited)
                self.may_have_grown += 0 if _key(fork) in self._inherited else inherited
            if forks:
                self.may_have_grown += sum(map(self._copied_by, [oldest, *forks]))
        self.may_have_grown = min(self.may_have_grown, sum(shared.values()))
        self._inherited, self._last = shared, dict(now.processes)
        self.bytes = sum(map(self._held_by, self._families))

    def measure(self) -> None:
        """Corrects the estimate. The kernel walks the forks' page tables, which holds them up."""
        for family in (each for each in self._families if len(each) > 1):
            shared = [proc.others_share(process) for process in family]
            # A process that ends meanwhile leaves its part to the rest, which would count twice.
            if None in shared or not all(proc.is_resident(each.pid) for each in family):
                continue
            of_oldest, *of_forks = (each or 0 for each in shared)
            # The oldest counts in full, so its share is spread over the forks.
            scale = 1 + of_oldest / max(1, sum(of_forks))
            for fork, part in zip(family[1:], of_forks, strict=True):
                self._inherited[_key(fork)] = round(part * scale)
        self.bytes, self.may_have_grown = sum(map(self._held_by, self._families)), 0

    def _copied_by(self, process: proc.Process) -> int:
        """The most that it can have copied on write: the page faults that did not grow it."""
        before = self._last.get(process.pid, process)
        growth = max(0, process.private_bytes - before.private_bytes)
        return max(0, (process.faults - before.faults) * proc.PAGE_BYTES - growth)

    def _held_by(self, family: Sequence[proc.Process]) -> int:
        added = (max(0, each.private_bytes - self._inherited.get(_key(each), 0)) for each in family)
        return max(sum(added), *(each.private_bytes for each in family))


def _key(process: proc.Process) -> tuple[int, int]:
    return process.pid, process.start_ticks
