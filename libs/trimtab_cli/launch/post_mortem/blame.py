"""Decides which of a node's processes failed by a fault of its own, and which only followed."""

import re
import signal
from collections.abc import Iterator, Sequence

from trimtab.probe.exits import Note
from trimtab.uplink.deaths import MAX_PLACES, Reader, lost_a_peer, printed_frames
from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_cli.launch.post_mortem.ranks import Ranks
from trimtab_core.masking import Masker
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, MemoryAtEnd

_SECOND = 10**9
# An exception that was printed this shortly before a failing exit is the reason for it.
_LAST_MOMENTS = 10 * _SECOND
# A launcher may take this long to clear up after a child has failed.
_AFTERMATH = 60 * _SECOND
_USED_TO_STOP = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)
# Errors that say only that a child has failed.
_OF_A_CHILD = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|CalledProcessError|BrokenProcessPool"
    r"|TerminatedWorkerError|SignalException|RuntimeError: DataLoader worker \(pid"
)
_FATAL = re.compile(r"Fatal Python error: ([^\n]*)\n")
_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
# What native code prints before it aborts.
_NATIVE_COMPLAINT = re.compile(
    r"^.*(?:what\(\):|Watchdog caught|Terminating process|Assertion .* failed|Check failed:).*$",
    re.MULTILINE,
)


class Blame:
    """`stream` is the end of the whole command's error output, and `exit_code` its status."""

    def __init__(
        self, pythons: Sequence[Python], masker: Masker, stream: str, exit_code: int
    ) -> None:
        self.ranks = Ranks(pythons)
        self._pythons, self._masker = pythons, masker
        self._stream, self._exit_code = stream, exit_code
        self._failed = {each: death for each in pythons if (death := self._death_of(each))}

    def deaths(self) -> dict[Python, Death]:
        """Those that bear on how the command ended, with times on `perf_counter_ns`."""
        tops = [each for each in self._failed if self._stands_alone(each)]
        found = dict(pair for python in tops for pair in self._behind(python))
        ends = [p.ended_ns for p in found if p.ended_ns and not p.is_replaced]
        for python, death in found.items():
            if python.is_replaced and not death.is_worker:
                death.part = max(death.part, DeathPart.REPLACED)
            elif _was_stopped(death) and death.time_ns > min(ends, default=death.time_ns):
                death.part = max(death.part, DeathPart.STOPPED)
        for python in self._pythons:
            is_done = python.ended_ns and python not in self._failed and not python.has_moved_on
            if is_done and not python.is_replaced and self._is_one_of_several(python):
                left = python.notes.get("exit") or python.notes.get("finalizing") or {}
                time_ns = left.get("time_ns", python.ended_ns)
                found[python] = Death(DeathPart.FINISHED, self.ranks.of(python), False, time_ns, 0)
        return found

    def _is_one_of_several(self, python: Python) -> bool:
        is_numbered = python.variables or python.notes.keys() & {"stepping", "framework_rank"}
        return bool(is_numbered) and self.ranks.is_rank(python)

    def _stands_alone(self, python: Python) -> bool:
        """A script that a shell went on from counts only if the shell kept its status."""
        if python.parent is not None:
            return self.ranks.is_rank(python)
        death = self._failed[python]
        status = 128 + death.signal if death.signal else death.exit_code
        return not python.is_replaced or status == self._exit_code

    def _behind(self, python: Python) -> Iterator[tuple[Python, Death]]:
        """The process's death or, if it only passed on its children's, theirs."""
        death = self._failed[python]
        said = " ".join(f"{each.type}: {each.message}" for each in death.raised)
        is_passed_on = bool(_OF_A_CHILD.search(said))
        children = [
            child
            for child in self.ranks.children[python]
            if (other := self._failed.get(child))
            and (is_passed_on or not (death.raised or death.signal or self.ranks.is_rank(python)))
            and other.time_ns > death.time_ns - _AFTERMATH
        ]
        if self.ranks.is_rank(python):
            # A rank's workers are ended as it exits, and the first to go is the one that counts.
            children = [c for c in children if self._failed[c].signal != signal.SIGTERM] or children
            children = sorted(children, key=lambda c: self._failed[c].time_ns)[:1]
        has_failed_ranks = any(
            each in self._failed and self.ranks.is_rank(each)
            for each in self.ranks.children[python]
        )
        if not children and (self.ranks.is_rank(python) or death.raised or not has_failed_ranks):
            yield python, death
        for child in children:
            for culprit, found in self._behind(child):
                if found.is_worker:
                    found.where = [*found.where, *death.where][:MAX_PLACES]
                yield culprit, found

    def _death_of(self, python: Python) -> Death | None:
        notes, status = python.notes, self._status_of(python)
        if status == 0:
            return None
        rank = self.ranks.of(python)
        death = Death(rank=rank, is_worker=rank is not None and not self.ranks.is_rank(python))
        death.time_ns = python.ended_ns or 0
        if status is not None:
            death.exit_code, death.signal = (status, 0) if status > 0 else (None, -status)
        reader = Reader(self._masker, notes.get("folder", ""), notes.get("package", ""))
        if (left := notes.get("exit")) and left["exit"] == status:
            death.time_ns, death.where = left["time_ns"], reader.places(left["stack"])
        if found := _fatal_exception(notes, death):
            note, chain = found
            death.time_ns, leaving = note["time_ns"], death.where
            reader.add_exceptions(death, chain)
            death.where = death.where or leaving
            if note.get("gpu_memory"):
                death.gpu_memory = MemoryAtEnd(True, *note["gpu_memory"])
        elif death.signal:
            self._add_native_end(python, death, reader)
        elif status is not None:
            death.last_words = reader.text(last_line(_text_of(python)))
        if "thread" in notes and (found is None or found[0] is not notes["thread"]):
            death.earlier = reader.exceptions(notes["thread"]["thread"][0])[-1]
        return death

    def _status_of(self, python: Python) -> int | None:
        """Where the kernel has not told, the process's notes do. None if it just vanished."""
        notes = python.notes
        if python.status is not None:
            return python.status
        if "uncaught" in notes:
            return 1
        if python.ended_ns is None or python.has_moved_on:
            left = notes.get("exit", {}) if "finalizing" in notes else {}
            return int(left.get("exit", 0))
        if (fatal := _FATAL.search(_text_of(python))) and fatal[1] in _FATAL_SIGNALS:
            return -_FATAL_SIGNALS[fatal[1]]
        if "exit" in notes or "finalizing" in notes:
            return int(notes.get("exit", {}).get("exit", 0))
        return 128 - self._exit_code if 128 < self._exit_code < 128 + signal.NSIG else None

    def _add_native_end(self, python: Python, death: Death, reader: Reader) -> None:
        if death.signal not in _FATAL_SIGNALS.values():
            return
        own = _text_of(python)
        # A job that has enabled the fault handler itself has the dump on its standard error.
        dump = _FATAL.split(own if _FATAL.search(own) else self._stream)[2:][-1:]
        threads = re.findall(r"^(Current thread|Thread) .*\n((?:  .*\n)*)", "".join(dump), re.M)
        current = [frames for kind, frames in threads if kind != "Thread"]
        # A thread of a library has no Python stack. The main thread's is printed last.
        for frames in current[:1] or [frames for _, frames in threads[-1:]]:
            death.where = reader.places(printed_frames(frames))
        if death.signal == signal.SIGABRT:
            complaints = _NATIVE_COMPLAINT.findall(self._stream)
            # The ranks share the stream, and a collective breaks in a thread of its library.
            fitting = [each for each in complaints if lost_a_peer(each) != bool(current)]
            death.last_words = reader.text((fitting or complaints or [""])[0])
            if lost_a_peer(death.last_words) and not current:
                death.part = DeathPart.VICTIM


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2].rpartition("\r")[2]


def _fatal_exception(notes: Note, death: Death) -> tuple[Note, list[Note]] | None:
    """The exception that the process died of, whether or not the program caught it first."""
    if uncaught := notes.get("uncaught"):
        return uncaught, uncaught["uncaught"]
    if death.exit_code is None:
        return None
    left, printed = notes.get("exit", {}), notes.get("printed", {})
    if left.get("exit") == death.exit_code and (chain := _less_exits(left["handling"])):
        return left, chain
    is_last = printed and death.time_ns - printed["time_ns"] < _LAST_MOMENTS
    if is_last and (chain := _less_exits(printed["printed"])):
        return printed, chain
    return (notes["thread"], notes["thread"]["thread"]) if "thread" in notes else None


def _less_exits(chain: list[Note]) -> list[Note]:
    return [each for each in chain if each["type"] not in ("SystemExit", "Exit", "Abort")]


def _was_stopped(death: Death) -> bool:
    if death.raised:
        return death.raised[0].type == "KeyboardInterrupt"
    return death.signal in (0, *_USED_TO_STOP)


def _text_of(python: Python) -> str:
    return python.output.decode(errors="replace")
