"""Copies a job's error output from one pipe to another, and keeps the end of it.

It is a process of its own, which outlives the launcher for as long as anything can write. So
nothing that happens to the launcher can hold the job up, or break its pipe.

Standard input is the job's pipe and standard error the real one. Standard output is a socket: its
closing is answered with the end of the output, once all that was written has been passed on.
"""

import fcntl
import os
import select
import sys
import termios
from contextlib import suppress

KEPT_BYTES = 2**17
_SOURCE, _LAUNCHER, _DESTINATION = 0, 1, 2


def _pass_on(data: bytes) -> None:
    """A pipe keeps a short write whole, so lines stay whole beside those of its other writers."""
    done = 0
    while done < len(data):
        end = done + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", done, end) + 1 or end
        try:
            done += os.write(_DESTINATION, data[done:end])
        except BlockingIOError:
            select.select([], [_DESTINATION], [])


def start(source: int, launcher: int) -> bool:
    """Fork twice, so that the relay is no part of the job's tree. False if that failed."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        # In a session of its own, neither Ctrl-Z nor a signal to the job's group reaches it.
        os.setsid()
        os.chdir("/")
        os.dup2(source, _SOURCE)
        os.dup2(launcher, _LAUNCHER)
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if descriptor > _DESTINATION:
                os.closerange(descriptor, descriptor + 1)
        if os.fork() == 0:
            _relay()
        os._exit(0)
    finally:
        os._exit(1)


def _relay() -> None:
    kept = bytearray()

    def copy(most: int) -> int:
        data = os.read(_SOURCE, most)
        kept.extend(data)
        del kept[:-KEPT_BYTES]
        _pass_on(data)
        return len(data)

    poll = select.poll()
    poll.register(_SOURCE, select.POLLIN)
    poll.register(_LAUNCHER, select.POLLIN)
    # With no events asked for, this wakes only when the destination's reader has gone.
    poll.register(_DESTINATION, 0)
    with suppress(OSError):
        while _DESTINATION not in (ready := dict(poll.poll())):
            if _LAUNCHER in ready:
                count = fcntl.ioctl(_SOURCE, termios.FIONREAD, bytes(4))
                waiting = int.from_bytes(count, sys.byteorder)
                while waiting > 0:
                    waiting -= copy(waiting)
                poll.unregister(_LAUNCHER)
                _answer(kept)
            elif not copy(KEPT_BYTES):
                break
    # Closed at once, so that the job meets a broken pipe as it would have without us.
    os.close(_SOURCE)
    os.close(_DESTINATION)
    _answer(kept)


def _answer(kept: bytearray) -> None:
    """The socket's buffer takes it all, so a launcher that is stopped holds nothing up."""
    with suppress(OSError):
        os.set_blocking(_LAUNCHER, False)
        os.write(_LAUNCHER, kept)
    with suppress(OSError):
        os.close(_LAUNCHER)
