"""Leaves the launcher what it needs to say how this process ended, even after SIGKILL.

The process hands over a file in memory and a socket. The file gets a copy of what Python writes
to standard error, and the stack after a fatal signal. The socket gets a note of each exception
that is printed and of each exit, and its closing tells the launcher when the process died.
Nothing here waits for the launcher, and there is no thread.

Every Python under `trimtab run` loads this file as it starts, so it imports little.
"""

# The public modules would load `enum` and `selectors` too.
import _signal  # type: ignore[import-not-found]  # noqa: PLC2701, RUF100
import _socket  # noqa: PLC2701, RUF100
import atexit
import faulthandler
import fcntl
import os
import sys
import time
from contextlib import suppress
from typing import Any

from trimtab.probe import exits
from trimtab.probe.exits import Note

# Where the launcher listens.
ADDRESS_VARIABLE = "TRIMTAB_POST_MORTEM"
# The copy starts again from the top of its file once it is this long.
RING_BYTES = 2**16
MAX_NOTE_BYTES = 200_000
# Asks a Python that makes no steps what holds its memory. By default this signal is ignored.
CENSUS_SIGNAL: int = _signal.SIGURG
# Call `watch_loader_workers` once this has been imported.
LOADER_MODULE = "torch.utils.data._utils.signal_handling"

# A job that closes all its descriptors will not come to use such numbers again.
_HIGH_DESCRIPTORS = (900, 200)
_MAX_VARIABLE = 4000
_MAX_ENVIRONMENT = 60_000
_KIND = _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK
_SPAWN = "torch.multiprocessing.spawn"


def address_of(name: str) -> str:
    return f"\0trimtab-post-mortem-{name}"


class _Recorder:
    def __init__(self, address: str) -> None:
        self._address = address
        self._ring = self._line = self._ring_id = -1
        self._written = self._printed = self._uncaught = self._status = 0
        self._variable_count = len(os.environ)
        self._holds_faults = self._takes_census = False
        self._search: Any = None
        self._enable_faults = faulthandler.enable
        self._connect()
        self._watch_faults()
        self._watch_stream()
        exits.Watched(sys, "exit", self._note_exit)
        exits.Watched(os, "_exit", self._note_exit)
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._note_end)
        self._offer_a_census()

    def send(self, note: Note, *descriptors: int) -> None:
        data = ascii(note | {"time_ns": time.perf_counter_ns()}).encode()
        packed = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if packed else []
        with suppress(OSError):
            line = _socket.socket(_socket.AF_UNIX, _KIND, 0, self._line)
            try:
                line.sendmsg([data], rights, _socket.MSG_NOSIGNAL)
            finally:
                line.detach()

    def _connect(self) -> None:
        """After a fork, the child's descriptors take the numbers of its parent's."""
        line = _socket.socket(_socket.AF_UNIX, _KIND)
        opened = [_file_in_memory()]
        try:
            self._ring = _place(opened[0], self._ring)
            self._ring_id, self._written = os.fstat(self._ring).st_ino, 0
            self._status = 0
            self._line = _place(line.fileno(), self._line)
            line.connect(self._address)
            credentials = line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if int.from_bytes(credentials[4:8], sys.byteorder) not in (0, os.geteuid()):
                line.shutdown(_socket.SHUT_RDWR)
            with suppress(OSError, AttributeError):  # Older kernels and builds lack it.
                opened.append(os.pidfd_open(os.getpid()))
            about = {"parent": os.getppid(), "folder": _folder(), "environment": _environment()}
            self.send(about | {"takes_census": self._takes_census}, *opened)
        finally:
            line.close()
            for each in opened:
                os.close(each)

    def _after_fork(self) -> None:
        with suppress(Exception):
            if os.fstat(self._ring).st_ino == self._ring_id:
                self._connect()

    def _watch_stream(self) -> None:
        """Sets one method of the stream, which stays the same object on the same descriptor."""
        buffer: Any = getattr(sys.stderr, "buffer", None)
        if buffer is None:
            return
        write_through = buffer.write

        def write(data: bytes) -> int | None:
            count: int | None = write_through(data)
            # No `suppress`, which the interpreter may have taken apart before its last writes.
            try:  # noqa: SIM105
                self._copy(memoryview(data).cast("B")[: count or 0][-RING_BYTES:])
            except Exception:
                pass
            return count

        buffer.write = write

    def _copy(self, data: memoryview) -> None:
        """Whatever prints an exception does so while Python still holds it, and so we see it."""
        if self._written > RING_BYTES and os.fstat(self._ring).st_ino == self._ring_id:
            self._written = 0
            os.ftruncate(self._ring, os.lseek(self._ring, 0, os.SEEK_CUR))
            os.lseek(self._ring, 0, os.SEEK_SET)
        # The job may print a secret that it has just loaded, and be killed before it can tell us.
        if len(os.environ) != self._variable_count:
            self._variable_count = len(os.environ)
            self.send({"environment": _environment()})
        self._written += os.write(self._ring, data)
        self._note_uncaught()
        handled = sys.exc_info()[1]
        # An id is used again once its object has gone, so it stands for one only briefly.
        mark = hash((id(handled), time.monotonic() // 1))
        if handled is None or mark == self._printed or self._uncaught:
            return
        if _tells_of(str(data, errors="replace"), handled):
            self._printed = mark
            kind = "thread" if exits.has_ended_a_thread(handled) else "printed"
            self.send({kind: exits.chain_of(handled)} | _circumstances(handled))

    def _note_uncaught(self) -> None:
        if (error := exits.uncaught()) is not None and id(error) != self._uncaught:
            self._uncaught = id(error)
            self.send({"uncaught": exits.chain_of(error)} | _circumstances(error))

    def _note_exit(self, code: object = None, *_: object) -> None:
        with suppress(Exception):
            note: Note = {"exit": exits.status_of(code)}
            # `multiprocessing` catches its process's SystemExit, and exits again with that status.
            stack = exits.stack_from(sys._getframe())
            caller = "".join(module for *_, module in stack[2:3])
            if note["exit"] == self._status != 0 and caller.startswith("multiprocessing."):
                return
            self._status = note["exit"]
            if note["exit"]:
                handled = sys.exc_info()[1]
                note["stack"] = stack
                note["handling"] = exits.chain_of(handled) if handled else []
                note |= _circumstances(handled)
            self.send(note)

    def _note_end(self) -> None:
        with suppress(Exception):
            self._note_uncaught()
            self.send({"finalizing": True, "environment": _environment()} | _identity(None))

    def _offer_a_census(self) -> None:
        """The offer ends if the job wants the signal itself, as for LSF's warning of its end."""
        if _signal.getsignal(CENSUS_SIGNAL) != _signal.SIG_DFL:
            return

        def withdraw(number: int = 0, *_: object) -> None:
            if number == CENSUS_SIGNAL:
                self._takes_census = False
                self.send({"takes_census": False})

        _signal.signal(CENSUS_SIGNAL, self._note_holder)
        _signal.siginterrupt(CENSUS_SIGNAL, False)
        self._takes_census = True
        self.send({"takes_census": True})
        exits.Watched(_signal, "signal", withdraw)

    def _note_holder(self, *_: object) -> None:
        with suppress(Exception):
            from trimtab.probe.memory import HolderSearch

            self._search = self._search or HolderSearch()
            if holder := self._search.look_now():
                self.send({"holder": tuple(holder)})

    def _watch_faults(self) -> None:
        """There is one fault handler, and it is the job's as soon as the job asks for it."""
        if faulthandler.is_enabled():
            return
        is_enabled = faulthandler.is_enabled
        self._enable_faults(self._ring)
        self._holds_faults = True

        def give_up(*_: object) -> None:
            self._holds_faults = False

        exits.Watched(faulthandler, "enable", give_up)
        exits.Watched(faulthandler, "disable", give_up)
        faulthandler.is_enabled = lambda: not self._holds_faults and is_enabled()

    def watch_faults_in_workers(self) -> None:
        """A loader's worker replaces the fault handler. Ours goes in front, and then calls it."""
        module: Any = sys.modules[LOADER_MODULE]
        set_handlers = module._set_worker_signal_handlers

        def set_both() -> None:
            if not self._holds_faults:
                set_handlers()
                return
            faulthandler.disable()
            set_handlers()
            self._enable_faults(self._ring)
            self._holds_faults = True

        module._set_worker_signal_handlers = set_both


_recorder: _Recorder | None = None


def begin() -> None:
    """Does nothing where no launcher can be reached."""
    global _recorder
    if name := os.environ.get(ADDRESS_VARIABLE):
        with suppress(Exception):
            _recorder = _Recorder(address_of(name))


def watch_loader_workers(_: object) -> None:
    if _recorder is not None:
        _recorder.watch_faults_in_workers()


def note_rank(rank: int) -> None:
    """This process makes the steps of that rank."""
    if _recorder is not None:
        _recorder.send({"stepping": rank, "environment": _environment()})


def _file_in_memory() -> int:
    """A Python that was built for an old C library, as Conda's are, has no `memfd_create`."""
    with suppress(AttributeError, OSError):
        return os.memfd_create("trimtab-stderr")
    flags = os.O_TMPFILE | os.O_RDWR
    with suppress(OSError):
        return os.open("/dev/shm", flags, 0o600)
    return os.open(os.environ.get("TMPDIR") or "/tmp", flags, 0o600)


def _place(descriptor: int, number: int) -> int:
    if number >= 0:
        return os.dup2(descriptor, number, inheritable=False)
    lowest = next((each for each in _HIGH_DESCRIPTORS if each + 20 < os.sysconf("SC_OPEN_MAX")), 3)
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)


def _tells_of(text: str, error: BaseException) -> bool:
    """A program may well write of other things while it handles an exception."""
    return type(error).__name__ in text or bool(str(error) and str(error)[:40] in text)


def _circumstances(error: BaseException | None) -> Note:
    note = {"environment": _environment(), "package": exits.main_package()} | _identity(error)
    # Asking a GPU that is in another kind of trouble may never return.
    if "out of memory" in str(error):
        with suppress(Exception):
            note["gpu_memory"] = exits.gpu_memory()
    return note


def _identity(error: BaseException | None) -> Note:
    """Ranks that no variable gives: the framework's, and those of `torch.multiprocessing.spawn`."""
    note: Note = {}
    with suppress(Exception):
        if placement := sys.modules.get("trimtab.probe.placement"):
            note["framework_rank"] = placement.rank_from_framework()[0]
    if type(error).__module__ == _SPAWN and hasattr(error, "error_pid"):
        note["child"] = (error.error_pid, error.error_index)  # type: ignore[union-attr]
        note["child_status"] = getattr(error, "exit_code", 0)
    frame = error and error.__traceback__ and error.__traceback__.tb_frame
    if frame and frame.f_globals.get("__name__") == _SPAWN and frame.f_code.co_name == "_wrap":
        note["index"] = frame.f_locals.get("i")
    return note


def _environment() -> dict[str, str]:
    """It has the rank's number, and the secrets to mask. Those set last are kept first."""
    kept, room = {}, _MAX_ENVIRONMENT
    for name in reversed(list(os.environ)):
        value = os.environ.get(name, "")  # Another thread may have deleted it.
        if len(value) <= _MAX_VARIABLE and (room := room - len(name) - len(value)) > 0:
            kept[name] = value
    return kept


def _folder() -> str:
    with suppress(OSError):
        return os.getcwd()  # noqa: PTH109
    return ""
