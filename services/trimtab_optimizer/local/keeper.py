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
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress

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
_prctl = ctypes.CDLL(None).prctl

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
        self._pipes: dict[int, bytes] = {}
        self._pid, self._problem = 0, ""
        self._kill_at = _NEVER
        self._asked_to_end = self._given_up = False
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def keep(self, command: _Command, import_path: list[str]) -> None:
        started = time.monotonic()
        self._pid, self._problem, self._pipes = _start(command)
        os.set_blocking(0, False)
        self._unsent += self._greeting()
        while (status := _reap(self._pid)) is None:
            self._serve()
        seconds = time.monotonic() - started
        _signal(-self._pid, signal.SIGKILL)
        _kill_the_rest(import_path)
        for pipe in list(self._pipes):
            while self._relay(pipe):
                pass
        # At a shutdown the command may get its SIGTERM just before we get ours.
        if self._given_up or signal.SIGTERM in (_read(self._signals) or b""):
            self._given_up, status = True, status or -signal.SIGTERM
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._emit(ENDED, _words(status, seconds, used.ru_utime + used.ru_stime, used.ru_maxrss))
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
        pipes = list(self._pipes) if len(self._unsent) < _CHUNK_BYTES else []
        readable, writable, _ = select.select(
            [self._signals, *pipes, *service, *self._callers, *listener],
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
        if source in self._pipes:
            self._relay(source)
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

    def _relay(self, pipe: int) -> bool:
        data = _read(pipe)
        if data:
            self._emit(self._pipes[pipe], data)
        elif data is not None:
            del self._pipes[pipe]
        return bool(data)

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
    os.execvpe(words[0], words, environment)


def _start(command: _Command) -> tuple[int, str, dict[int, bytes]]:
    """The pid, why the command could not be started, and the kind of frame for each pipe."""
    problems, output, errors = os.pipe(), os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(output[1], 1)
            os.dup2(errors[1], 2)
            _become(*command)
        except (OSError, ValueError) as error:
            os.write(problems[1], (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(127)
    for _, writing in (problems, output, errors):
        os.close(writing)
    for reading, _ in (output, errors):
        os.set_blocking(reading, False)
    return pid, os.read(problems[0], 1000).decode(), {output[0]: OUTPUT, errors[0]: ERRORS}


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
        from trimtab._shared.proc import descendants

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
