"""Reads how one process died from its notes, its status and its error output."""

import re
import signal

from trimtab.probe.exits import Note
from trimtab.uplink.deaths import Reader, lost_a_peer, printed_frames
from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_core.masking import Masker
from trimtab_protos.trimtab.collector.v1 import Death, DeathPart, MemoryAtEnd

# An exception that was printed this shortly before a failing exit is the reason for it.
_LAST_MOMENTS = 10 * 10**9
_FATAL = re.compile(r"Fatal Python error: ([^\n]*)\n")
_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
# How torchrun and a PyTorch loader report a child's end.
_BY_TORCHRUN = re.compile(r"exitcode *: (-?\d{1,3})\)?(?: local_rank: \d+)? \(pid: (\d+)\)")
_BY_A_LOADER = re.compile(r"DataLoader worker \(pid (\d+)\) is killed by signal: ([\w ]+)")
_SIGNALS_BY_TEXT = {signal.strsignal(each): each for each in signal.Signals}
# What native code prints before it aborts.
_NATIVE_COMPLAINT = re.compile(
    r"^.*(?:what\(\):|Watchdog caught|Terminating process|Assertion .* failed|Check failed:).*$",
    re.MULTILINE,
)


class DeathReader:
    """`stream` is the end of the whole command's error output, and `exit_code` its status."""

    def __init__(self, masker: Masker, stream: str, exit_code: int) -> None:
        self._masker, self._stream, self._exit_code = masker, stream, exit_code

    def death_of(self, python: Python) -> Death | None:
        """None unless it failed. Its rank is left for the caller to fill in."""
        notes, status = python.notes, self._status_of(python)
        if status == 0:
            return None
        death = Death(time_ns=python.ended_ns or python.left_ns or 0)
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
            # The stream has native code's words too, but under a launcher ends with the launcher's.
            said = self._stream if python.parent is None and not python.variables else ""
            death.last_words = reader.text(last_line(said or _text_of(python)))
        if "thread" in notes and (found is None or found[0] is not notes["thread"]):
            death.earlier = reader.exceptions(notes["thread"]["thread"][0])[-1]
        return death

    def _status_of(self, python: Python) -> int | None:
        """Where the kernel has not told, its parent or its notes do. None if it just vanished."""
        notes = python.notes
        if python.status is not None:
            return python.status
        if python.parent and (status := _reported_by(python.parent).get(str(python.pid))):
            return status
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


def _reported_by(parent: Python) -> dict[str, int]:
    """The statuses that a process gave for its children, by their pids."""
    text = _text_of(parent)
    statuses = {pid: int(status) for status, pid in _BY_TORCHRUN.findall(text)}
    statuses |= {pid: -_SIGNALS_BY_TEXT.get(name, 0) for pid, name in _BY_A_LOADER.findall(text)}
    if "child" in parent.notes:
        statuses[str(parent.notes["child"][0])] = int(parent.notes.get("child_status", 0))
    return statuses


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


def _text_of(python: Python) -> str:
    return python.output.decode(errors="replace")
