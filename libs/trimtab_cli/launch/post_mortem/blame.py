"""Decides which of a node's processes failed by a fault of its own, and which only followed."""

import re
import signal
from collections.abc import Iterator, Sequence

from trimtab.uplink.deaths import MAX_PLACES
from trimtab_cli.launch.post_mortem.death import DeathReader
from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_cli.launch.post_mortem.ranks import Ranks
from trimtab_core.masking import Masker
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart

# A shell's statuses for a program that could not start, or that a signal killed, begin here.
_SHELLS_OWN_STATUS = 126
# A launcher may take this long to clear up after a child has failed.
_AFTERMATH = 60 * 10**9
_AT_ONCE = 5 * 10**9
_USED_TO_STOP = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)
# Errors that say only that a child has failed.
_OF_A_CHILD = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|CalledProcessError|BrokenProcessPool"
    r"|TerminatedWorkerError|SignalException|RuntimeError: DataLoader worker \(pid"
)
# A rank may meet these before it learns that the worker whose batch it was fetching has died.
_OF_A_CONNECTION = re.compile(r"\b(Connection(Reset|Refused)|BrokenPipe|EOF|FileNotFound)Error")


class Blame:
    """`stream` is the end of the whole command's error output, and `exit_code` its status."""

    def __init__(
        self, pythons: Sequence[Python], masker: Masker, stream: str, exit_code: int
    ) -> None:
        self.ranks = ranks = Ranks(pythons)
        self._pythons, self._exit_code = pythons, exit_code
        reader = DeathReader(masker, stream, exit_code)
        self._failed = {each: death for each in pythons if (death := reader.death_of(each))}
        for python, death in self._failed.items():
            death.rank = ranks.of(python)
            death.is_worker = death.rank is not None and not ranks.is_rank(python)

    def deaths(self) -> dict[Python, Death]:
        """Those that bear on how the command ended, with times on `perf_counter_ns`."""
        tops = [each for each in self._failed if self._stands_alone(each)]
        found = dict(pair for python in tops for pair in self._behind(python))
        replaced = {p for p in found if not found[p].is_worker and self.ranks.is_replaced(p)}
        first_end = min((p.ended_ns for p in found.keys() - replaced if p.ended_ns), default=None)
        for python, death in list(found.items()):
            if python not in replaced:
                if first_end is not None and death.time_ns > first_end and _was_stopped(death):
                    death.part = max(death.part, DeathPart.STOPPED)
            elif death.part == DeathPart.VICTIM or death.signal == signal.SIGTERM:
                del found[python]
            else:
                death.part = DeathPart.REPLACED
        for python in filter(self._has_finished, self._pythons):
            rank, time_ns = self.ranks.of(python), python.left_ns or 0
            found[python] = Death(DeathPart.FINISHED, rank, time_ns=time_ns, exit_code=0)
        return found

    def _has_finished(self, python: Python) -> bool:
        is_done = python.ended_ns and python not in self._failed and not python.has_moved_on
        return bool(is_done) and self._is_numbered(python) and not self.ranks.is_replaced(python)

    def _is_numbered(self, python: Python) -> bool:
        has_number = python.variables or python.notes.keys() & {"stepping", "framework_rank"}
        return bool(has_number) and self.ranks.is_rank(python)

    def _stands_alone(self, python: Python) -> bool:
        """A shell may go on after a script has failed, and then fail for a reason of its own."""
        if python.parent is not None:
            return self.ranks.is_rank(python)
        death = self._failed[python]
        if self._exit_code == (128 + death.signal if death.signal else death.exit_code):
            return True
        is_the_shells = self._exit_code >= _SHELLS_OWN_STATUS and not death.signal
        return not self.ranks.is_replaced(python) and (
            self._is_numbered(python) or not is_the_shells
        )

    def _behind(self, python: Python) -> Iterator[tuple[Python, Death]]:
        """The process's death or, if it only passed on its children's, theirs."""
        death, is_rank = self._failed[python], self.ranks.is_rank(python)
        failed = list(self._failed_below(python))
        children = self._reasons_for(python, failed)
        if is_rank:
            # A rank's workers are ended as it exits, and the first to go is the one that counts.
            children.sort(key=lambda c: (self._was_dismissed(c), self._failed[c].time_ns))
            del children[1:]
        if not children and (is_rank or death.raised or not any(map(self.ranks.is_rank, failed))):
            yield python, death
        for child in children:
            for culprit, found in self._behind(child):
                # A parent that ran none of the user's code is a launcher, as `accelerate` is.
                found.is_worker &= bool(death.where)
                if found.is_worker:
                    outer = [each for each in death.where if each not in found.where]
                    found.where = [*found.where, *outer][:MAX_PLACES]
                yield culprit, found

    def _reasons_for(self, python: Python, failed: list[Python]) -> list[Python]:
        """Those of its failed children whose failure a process only passed on."""
        death = self._failed[python]
        ago = {child: death.time_ns - self._failed[child].time_ns for child in failed}
        recent = [child for child in failed if ago[child] < _AFTERMATH]
        said = " ".join(f"{each.type}: {each.message}" for each in death.raised)
        if _OF_A_CHILD.search(said):
            return recent
        if _OF_A_CONNECTION.search(said):
            killed = [c for c in failed if self._failed[c].signal not in (0, signal.SIGTERM)]
            return [child for child in killed if abs(ago[child]) < _AT_ONCE]
        if death.raised or death.signal or "stepping" in python.notes:
            return []
        # A program ends its own workers, as when it closes a pool, and a launcher ends its ranks
        # as it leaves. Neither is a reason for leaving.
        return [
            child
            for child in recent
            if not self._was_dismissed(child)
            or (ago[child] > 0 and (self.ranks.is_rank(child) or not self.ranks.is_rank(python)))
        ]

    def _was_dismissed(self, child: Python) -> bool:
        """A parent that terminates a child reaps it at once, so its status may be unknown."""
        death = self._failed[child]
        return death.exit_code is None and death.signal in (0, signal.SIGTERM)

    def _failed_below(self, python: Python) -> Iterator[Python]:
        """A fork server may stand between a process and its workers."""
        for child in self.ranks.children[python]:
            if child in self._failed:
                yield child
            elif child.ended_ns is None or child.ended_ns > self._failed[python].time_ns:
                yield from filter(self._failed.__contains__, self.ranks.children[child])


def _was_stopped(death: Death) -> bool:
    if death.raised:
        return death.raised[0].type == "KeyboardInterrupt"
    return death.signal in (0, *_USED_TO_STOP)
