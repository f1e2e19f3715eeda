"""Starts the command, and ends the processes that it leaves behind."""

import ctypes
import os
import signal
import time
from contextlib import suppress

from trimtab_optimizer.runners.local.shim.output import WRITE_SIGNALS, Output
from trimtab_optimizer.runners.local.shim.protocol import ERRORS, OUTPUT

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)

# Its words, its environment, its working directory and its cores.
Command = tuple[list[str], dict[str, str], str, list[int]]


def start(command: Command, streams: Output) -> tuple[int, str]:
    """Returns the child's pid, and the reason if it could not run the command."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    problems, output, errors = os.pipe(), streams.open(OUTPUT), streams.open(ERRORS)
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(output, 1)
            os.dup2(errors, 2)
            _exec(*command)
        except (OSError, ValueError) as error:
            os.write(problems[1], (getattr(error, "strerror", None) or str(error)).encode())
        finally:
            os._exit(127)
    for writing in (problems[1], output, errors):
        os.close(writing)
    return pid, os.read(problems[0], 1000).decode()


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def reap(pid: int) -> int | None:
    """The command's exit status, if it has ended. Orphans that have are reaped on the way."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def has_children() -> bool:
    """Children that have ended are reaped first, and so do not count."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_the_rest() -> None:
    """As the subreaper, a shim inherits even the processes that left the command's group."""
    while has_children():
        # Few commands need this, and it would add to the size of every shim.
        from trimtab_core.proc import descendants

        for pid in descendants(os.getpid()):
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.002)


def _exec(words: list[str], environment: dict[str, str], folder: str, cores: list[int]) -> None:
    os.setsid()
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.sched_setaffinity(0, cores)
    os.chdir(folder)
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WRITE_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    # Unlike Python's, the C library's hands a script without a `#!` line to the shell, as env does.
    arguments = (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))
    _libc.execvp(arguments[0], arguments)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
