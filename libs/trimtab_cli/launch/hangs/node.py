"""Looks at all the job's processes on this node, and times for how long none has moved."""

import os
import time
from collections.abc import Iterable, Mapping

from trimtab_cli.launch.hangs import places
from trimtab_cli.launch.hangs.describing import describe, is_a_script, is_idle_by_design
from trimtab_cli.launch.hangs.movement import find_mover, is_at_work
from trimtab_cli.launch.hangs.processes import Process, read_process
from trimtab_cli.launch.hangs.ranks import Position, Rank, find_ranks
from trimtab_cli.launch.hangs.tcp import read_sockets
from trimtab_core import proc
from trimtab_protos.trimtab.collector.v1 import Standstill

# After so many looks at one rank alone, the processes are sorted anew.
_SHORT_LOOKS = 4
# More than this between two looks is time for which we were suspended with the job.
_LONGEST_GAP_SECONDS = 20.0


class Node:
    def __init__(self, root: int | None = None) -> None:
        """The job is the descendants of `root`, which is this process by default."""
        self._root = root or os.getpid()
        self._earlier: dict[int, Process] = {}
        self._rank_pids: set[int] = set()
        self._looked_at = self._seconds = self._line_seconds = 0.0
        # The rank that moved last, and the process by which it did. It will likely move again,
        # which spares a look at all the others.
        self._mover: tuple[Rank, int] | None = None
        self._short_looks = 0

    @property
    def is_at_work(self) -> bool:
        """Whether the last look saw work being done, or a wait that is no fault."""
        return self._mover is not None

    def forget(self) -> None:
        """Starts the clock anew."""
        self._earlier, self._mover = {}, None
        self._seconds = self._line_seconds = 0.0

    def look(self, joined: Mapping[int, Position]) -> Standstill | None:
        """None if something has moved since the last look. `joined` is by pid."""
        began, earlier = time.monotonic(), self._earlier
        since, self._looked_at = min(began - self._looked_at, _LONGEST_GAP_SECONDS), began
        seconds, self._seconds = self._seconds + since, 0.0
        line_seconds, self._line_seconds = self._line_seconds + since, 0.0
        if self._moves_again(joined):
            return None
        processes = _read(proc.descendants(self._root))
        self._earlier = {each.pid: each for each in processes}
        ranks, strays = find_ranks(processes, joined)
        self._mover, self._short_looks = None, 0
        known, self._rank_pids = self._rank_pids, {rank.process.pid for rank in ranks}
        if not earlier or known - self._earlier.keys():  # A rank has ended.
            return None
        for rank in ranks:
            if mover := _mover_of(rank, earlier):
                self._mover = (rank, mover) if mover in earlier else None
                return None
        # With no rank running, the command itself is one of these, and all that it does counts.
        if any(is_at_work(each, earlier, is_awaited=not ranks) for each in strays):
            return None
        is_repeating = any(find_mover(rank, earlier, by_line=False) for rank in ranks)
        self._seconds, self._line_seconds = 0.0 if is_repeating else seconds, line_seconds
        still = [each for rank in filter(is_a_script, ranks) for each in describe(rank, earlier)]
        return Standstill(self._seconds, still, line_seconds)

    def _moves_again(self, joined: Mapping[int, Position]) -> bool:
        if self._mover is None or self._short_looks >= _SHORT_LOOKS:
            return False
        self._short_looks += 1
        rank, pid = self._mover
        processes = _read(dict.fromkeys([rank.process.pid, pid]))
        if not processes or processes[0].pid != rank.process.pid:
            return False
        positions = [joined[rank.process.pid]] if rank.process.pid in joined else rank.positions
        again = Rank(processes[0], positions, processes[1:])
        # Until it has done its imports, torchrun looks like a rank.
        if places.starts_ranks(again.process.main.stack) or not _mover_of(again, self._earlier):
            return False
        self._earlier |= {each.pid: each for each in processes}
        return True


def _mover_of(rank: Rank, earlier: Mapping[int, Process]) -> int | None:
    return rank.process.pid if is_idle_by_design(rank) else find_mover(rank, earlier, by_line=True)


def _read(pids: Iterable[int]) -> list[Process]:
    sockets = read_sockets()
    return [process for pid in pids if (process := read_process(pid, sockets))]
