"""The parent of one command, which sees to it that none of the command's processes outlives it.

A script, started for every command, so it imports as little as it can. Its standard input is a
socket to the service. From there it reads the command; a further byte asks the command to end,
and the end of the input, which the service's death also brings, kills it. It answers with the
command's pid, and at the end with how the command ended.
"""

import ctypes
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    # The public module imports `enum`, which would add a third to our start.
    import _signal as signal

_CONTROL = 0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def _become(words: list[str], environment: dict[str, str], folder: str, cores: list[int]) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), _CONTROL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.sched_setaffinity(0, cores)
    os.chdir(folder)
    os.execvpe(words[0], words, environment)


def _start(command: tuple[list[str], dict[str, str], str, list[int]]) -> tuple[int, str]:
    """The pid, and why the command could not be started."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _become(*command)
        except (OSError, ValueError) as error:
            os.write(writing, (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(127)
    os.close(writing)
    return pid, os.read(reading, 1000).decode()


def _signal(pid: int, number: int) -> None:
    try:  # noqa: SIM105 - contextlib takes longer to import than this script to run
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def _wait(pid: int, child_ended: int) -> int:
    """The command's exit status. Orphans that end before it are reaped on the way."""
    sources = [_CONTROL, child_ended]
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return os.waitstatus_to_exitcode(ended[1])
        for source in select.select(sources, [], [])[0]:
            try:
                received = os.read(source, 4096)
            except ConnectionError:
                received = b""
            if source == _CONTROL:
                _signal(-pid, signal.SIGTERM if received else signal.SIGKILL)
                sources = sources if received else [child_ended]


def _kill_the_rest(import_path: list[str]) -> None:
    """As the subreaper we inherit even the processes that left the command's group."""
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        sys.path[:] = import_path
        from trimtab._shared.proc import descendants

        for pid in descendants(os.getpid()):
            _signal(pid, signal.SIGKILL)
        time.sleep(0.002)


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(_CONTROL, size - len(data)) or os._exit(1)
    return data


def _tell(*words: object) -> None:
    try:  # noqa: SIM105
        os.write(_CONTROL, " ".join(map(str, words)).encode() + b"\n")
    except ConnectionError:
        pass


def main() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command, import_path = marshal.loads(_receive(int.from_bytes(_receive(4), "big")))
    child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    started = time.monotonic()
    pid, problem = _start(command)
    _tell(pid, problem)
    status = _wait(pid, child_ended)
    seconds = time.monotonic() - started
    _signal(-pid, signal.SIGKILL)
    _kill_the_rest(import_path)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    _tell(status, seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
    os._exit(0)


if __name__ == "__main__":
    main()
