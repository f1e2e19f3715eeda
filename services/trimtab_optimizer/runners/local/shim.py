"""The parent of one command. It outlives the service, and ends all that the command started.

A script that the service starts once, and that forks a keeper for each socket that it is sent: an
interpreter of its own would be a third of what a trial costs. It imports little, because Linux
counts a keeper's size into the peak of its command.

A keeper sends its pid and reads its order. From then on the service sends single bytes, and the
keeper sends frames: `STARTED`, the output, and `ENDED`.

A later service connects at the order's `place`, and is sent every frame from the first. When the
command ends, a file of those frames takes the socket's place. A socket that nobody listens on
therefore means that the command was given up.
"""

import ctypes
import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from itertools import groupby

# What a new connection begins with. The last is for `trimtab down`.
ATTACH, GIVE_UP, GIVE_UP_IF_ALONE = b"a", b"g", b"o"
# What the attached service says.
TERMINATE, KILL = b"t", b"k"
# A frame is its kind, four bytes of length, and its data.
STARTED, OUTPUT, ERRORS, GAP, ENDED = b"S", b"O", b"E", b"G", b"X"
HEADER_BYTES = 5
# If no keeper could be forked, the negated number of the error stands for its pid.
PID_BYTES = 4
GRACE_SECONDS = 2.0

# Of a long output, a later service is sent this much of the start, and as much of the end or more.
_KEPT_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**16
_NEVER = float("inf")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
# The first is queued for each write to a pipe, and Linux sends the second if the queue is full.
_WRITE_SIGNALS = (signal.SIGRTMIN, signal.SIGIO)
# Where the descriptor is in each `signalfd_siginfo`, and the size of one, counted in ints.
_FD_IN_SIGINFO, _SIGINFO_INTS = 5, 32

_Command = tuple[list[str], dict[str, str], str, list[int]]


def _frame(kind: bytes, data: bytes) -> bytes:
    return kind + len(data).to_bytes(HEADER_BYTES - 1, "big") + data


def _words(*words: object) -> bytes:
    return " ".join(map(str, words)).encode()


class _Transcript:
    def __init__(self) -> None:
        self._head, self._older, self._newer = bytearray(), bytearray(), bytearray()
        self._gap = b""

    def add(self, frame: bytes) -> None:
        if len(self._head) < _KEPT_BYTES:
            self._head += frame
            return
        if len(self._newer) >= _KEPT_BYTES:
            self._gap = _frame(GAP, b"") if self._older else b""
            self._older, self._newer = self._newer, bytearray()
        self._newer += frame

    def frames(self) -> bytes:
        return b"".join([self._head, self._gap, self._older, self._newer])


class _Output:
    """The command's two streams, read in the order in which they were written.

    One pipe for both would keep that order too, but would let a write to one stream cut a line of
    the other. So each has a pipe, and Linux queues a signal that names the pipe for every write.
    """

    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _WRITE_SIGNALS)
        mask = (ctypes.c_uint64 * 16)(1 << (signal.SIGRTMIN - 1))
        self.signals: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        # The kind of frame for each pipe that is still open.
        self.pipes: dict[int, bytes] = {}
        self._writes: list[int] = []

    def open(self, kind: bytes) -> int:
        """Returns the end to write to."""
        reading, writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGRTMIN)
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        self.pipes[reading] = kind
        return writing

    def note_writes(self) -> None:
        if queued := _read(self.signals, 4 * _CHUNK_BYTES):
            self._writes += memoryview(queued).cast("i")[_FD_IN_SIGINFO::_SIGINFO_INTS]
            if len(queued) == 4 * _CHUNK_BYTES:
                self.note_writes()

    def read(self) -> list[tuple[bytes, bytes]]:
        """Each piece with its kind. It reads until both pipes are empty at the same time."""
        kinds = dict(self.pipes)
        found = {pipe: bytearray() for pipe in kinds}
        size, before = 0, -1
        while before < size < 4 * _CHUNK_BYTES:
            self.note_writes()
            for pipe in list(self.pipes):
                if (data := _read(pipe)) == b"":
                    del self.pipes[pipe]
                found[pipe] += data or b""
            size, before = sum(map(len, found.values())), size
        writes, self._writes = self._writes, []
        pieces = interleaved({pipe: bytes(data) for pipe, data in found.items() if data}, writes)
        return [(kinds[pipe], data) for pipe, data in pieces]


def interleaved(output: dict[int, bytes], writes: list[int]) -> list[tuple[int, bytes]]:
    """`writes` names the pipe of each write, but not its size.

    Each turn that a stream took is given one line, from the end backwards. The further lines are
    shared by the turns' further writes, and the first turn has what is left.
    """
    if len(output) < 2:
        return list(output.items())
    turns = [(pipe, len(list(run))) for pipe, run in groupby(writes)]
    placed = []
    for pipe, data in output.items():
        lines = data.splitlines(keepends=True)
        own = [(turn, count - 1) for turn, (each, count) in enumerate(turns) if each == pipe]
        own = own or [(len(turns), 0)]
        further = sum(count for _, count in own)
        share = min(1, max(0, len(lines) - len(own)) / (further or 1))
        end, later = len(lines), 0
        for taken, (turn, count) in enumerate(reversed(own), 1):
            later += count
            start = max(0, len(lines) - taken - round(later * share)) if taken < len(own) else 0
            placed.append((turn, pipe, b"".join(lines[start:end])))
            end = start
    return [(pipe, data) for _, pipe, data in sorted(placed) if data]


class _Place:
    """Where a later service looks. That renames the folder first, so we hold it open."""

    def __init__(self, path: str) -> None:
        folder, name = os.path.split(path)
        opened = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"  # Short enough for a socket.
        self._path, self._draft = f"{opened}/{name}", f"{opened}/.{name}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self._draft)
        self.listener.listen()
        # By its name, which fails if a later service has taken the folder over meanwhile.
        os.rename(self._draft, path)  # noqa: PTH104

    def leave(self, frames: bytes) -> None:
        try:
            with open(self._draft, "wb") as file:  # noqa: PTH123
                file.write(frames)
            os.rename(self._draft, self._path)  # noqa: PTH104
        except OSError:
            pass  # The service that is attached is told all the same.


class _Keeper:
    """With `needs_service`, a failure may be the fault of a service that had died or frozen."""

    def __init__(self, place: _Place | None, orphan_seconds: float, needs_service: bool) -> None:
        self._place = place
        self._orphan_seconds = orphan_seconds if place else 0
        self._needs_service = needs_service
        self._service: int | None = 0
        self._callers: list[int] = []
        self._unsent = bytearray()
        self._transcript = _Transcript()
        self._output = _Output()
        self._pid, self._problem = 0, ""
        self._kill_at = _NEVER
        self._asked_to_end = self._given_up = False
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def keep(self, command: _Command, import_path: list[str]) -> None:
        started = time.monotonic()
        self._pid, self._problem = _start(command, self._output)
        os.set_blocking(0, False)
        self._unsent += self._greeting()
        while (status := _reap(self._pid)) is None:
            self._serve()
        seconds = time.monotonic() - started
        _signal(-self._pid, signal.SIGKILL)
        _kill_the_rest(import_path)
        while self._relay():
            pass
        # At a shutdown the command may get its SIGTERM just before we get ours.
        if self._given_up or signal.SIGTERM in (_read(self._signals) or b""):
            self._given_up, status = True, status or -signal.SIGTERM
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        paging = used.ru_maxrss, used.ru_minflt, used.ru_oublock
        self._emit(ENDED, _words(status, seconds, used.ru_utime + used.ru_stime, *paging))
        self._finish(is_void=self._given_up or (status != 0 and self._needs_service))

    def _finish(self, *, is_void: bool) -> None:
        if self._place:
            if not is_void:
                self._place.leave(self._greeting() + self._transcript.frames())
            self._place.listener.close()
        for caller in self._callers:
            os.close(caller)
        while self._service is not None and self._unsent:
            select.select([], [self._service], [])
            self._send()

    def _greeting(self) -> bytes:
        return _frame(STARTED, _words(self._pid, int(self._asked_to_end), self._problem))

    def _serve(self) -> None:
        service = [] if self._service is None else [self._service]
        listener = [self._place.listener.fileno()] if self._place else []
        # A service that falls behind holds the command up, and so misses none of its output.
        pipes = list(self._output.pipes) if len(self._unsent) < _CHUNK_BYTES else []
        readable, writable, _ = select.select(
            [self._signals, self._output.signals, *pipes, *service, *self._callers, *listener],
            service if self._unsent else [],
            [],
            min(max(0, self._kill_at - time.monotonic()), 3600),
        )
        if writable:
            self._send()
        for source in readable:
            self._attend_to(source)
        if time.monotonic() >= self._kill_at:
            self._given_up, self._kill_at = True, _NEVER
            _signal(-self._pid, signal.SIGKILL)

    def _attend_to(self, source: int) -> None:
        if source in self._output.pipes:
            self._relay()
        elif source == self._output.signals:
            self._output.note_writes()
        elif source == self._service:
            self._obey(_read(source))
        elif source in self._callers:
            self._answer(source)
        elif source == self._signals:
            if signal.SIGTERM in (_read(source) or b""):
                self._give_up()
        elif self._place and source == self._place.listener.fileno():
            self._callers.append(self._place.listener.accept()[0].detach())
            os.set_blocking(self._callers[-1], False)

    def _answer(self, caller: int) -> None:
        said = _read(caller, 1)
        if said == b"" or (said == GIVE_UP_IF_ALONE and self._service is not None):
            self._callers.remove(caller)
            os.close(caller)
        elif said in (GIVE_UP, GIVE_UP_IF_ALONE):
            self._give_up()
        elif said == ATTACH and not self._given_up:
            self._detach()
            self._callers.remove(caller)
            self._service, self._kill_at = caller, _NEVER
            self._unsent += self._greeting() + self._transcript.frames()

    def _obey(self, said: bytes | None) -> None:
        if said == b"":
            self._detach()
        elif said:
            self._asked_to_end |= TERMINATE in said
            _signal(-self._pid, signal.SIGKILL if KILL in said else signal.SIGTERM)

    def _give_up(self) -> None:
        if not self._given_up:
            self._given_up, self._kill_at = True, time.monotonic() + GRACE_SECONDS
            _signal(-self._pid, signal.SIGTERM)

    def _detach(self) -> None:
        if self._service is not None:
            os.close(self._service)
        self._service = None
        self._unsent.clear()
        self._kill_at = min(self._kill_at, time.monotonic() + self._orphan_seconds)

    def _relay(self) -> bool:
        pieces = self._output.read()
        for kind, data in pieces:
            self._emit(kind, data)
        return bool(pieces)

    def _emit(self, kind: bytes, data: bytes) -> None:
        self._transcript.add(frame := _frame(kind, data))
        if self._service is not None:
            self._unsent += frame

    def _send(self) -> None:
        assert self._service is not None
        try:
            del self._unsent[: os.write(self._service, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._detach()


def _become(words: list[str], environment: dict[str, str], folder: str, cores: list[int]) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.sched_setaffinity(0, cores)
    os.chdir(folder)
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WRITE_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    # Unlike Python's, the C library's hands a script without a `#!` line to the shell, as env does.
    arguments = (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))
    _libc.execvp(arguments[0], arguments)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _start(command: _Command, streams: _Output) -> tuple[int, str]:
    """The pid, and why the command could not be started."""
    problems, output, errors = os.pipe(), streams.open(OUTPUT), streams.open(ERRORS)
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(output, 1)
            os.dup2(errors, 2)
            _become(*command)
        except (OSError, ValueError) as error:
            os.write(problems[1], (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(127)
    for writing in (problems[1], output, errors):
        os.close(writing)
    return pid, os.read(problems[0], 1000).decode()


def _read(source: int, size: int = _CHUNK_BYTES) -> bytes | None:
    """Empty at the end, and None if nothing has come yet."""
    try:
        return os.read(source, size)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _reap(pid: int) -> int | None:
    """The command's exit status, if it has ended. Orphans that have are reaped on the way."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _has_children() -> bool:
    """Those that have ended are reaped first."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_the_rest(import_path: list[str]) -> None:
    """As the subreaper we inherit even the processes that left the command's group."""
    while _has_children():
        sys.path[:] = import_path
        from trimtab_core.proc import descendants

        for pid in descendants(os.getpid()):
            _signal(pid, signal.SIGKILL)
        time.sleep(0.002)


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += _read(0, size - len(data)) or os._exit(1)
    return data


def _take(path: str) -> _Place | None:
    try:
        return _Place(path) if path else None
    except FileNotFoundError:
        os._exit(1)  # Whoever has taken the folder over starts the command.
    except OSError:
        return None  # Some file systems hold no sockets. The command then ends with the service.


def _tell_pid(line: int, pid: int) -> None:
    with suppress(ConnectionError):
        os.write(line, pid.to_bytes(PID_BYTES, "big", signed=True))


def _be_a_keeper(line: int) -> None:
    os.dup2(line, 0)
    os.close(line)
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _tell_pid(0, os.getpid())
    order = marshal.loads(_receive(int.from_bytes(_receive(4), "big")))
    keeper = _Keeper(_take(order["place"]), order["orphan_seconds"], order["needs_service"])
    keeper.keep(order["command"], order["import_path"])


def main() -> None:
    """Ends with the service. The keepers do not."""
    signal.signal(signal.SIGCHLD, lambda *_: _has_children())
    service = socket.socket(fileno=0)
    while lines := socket.recv_fds(service, 1, maxfds=1)[1]:
        try:
            if os.fork() == 0:
                try:
                    _be_a_keeper(lines[0])
                finally:
                    os._exit(0)
        except OSError as error:
            _tell_pid(lines[0], -(error.errno or 1))
        os.close(lines[0])


if __name__ == "__main__":
    main()
