"""The end of what the whole command writes to standard error, where it can be had harmlessly.

A file is read back. A pipe gets a relay in front of it. A terminal is left alone: programs read
keys from it, set its modes and control jobs through it, and no stand-in would do all that.
"""

import os
import select
import signal
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path

from trimtab_cli.launch.command import TERMINATING_SIGNALS
from trimtab_cli.launch.post_mortem import relay

_DRAIN_SECONDS = 5.0
_KILLED = {128 + each for each in (*TERMINATING_SIGNALS, signal.SIGKILL)}
_STDOUT, _STDERR = 1, 2


class ErrorStream:
    """Make it with all signals blocked, which the relay inherits, and before adopting orphans."""

    def __init__(self, *, may_relay: bool) -> None:
        # What the command's standard streams are to be, as arguments of `subprocess.Popen`.
        self.redirections: dict[str, int] = {}
        self._relay: socket.socket | None = None
        self._file_start: int | None = None
        if sys.stderr is None:  # It was closed, and its number may be another file's by now.
            return
        with suppress(OSError):
            ours = os.fstat(_STDERR)
            if stat.S_ISREG(ours.st_mode):
                self._file_start = ours.st_size
            elif stat.S_ISFIFO(ours.st_mode) and may_relay:
                # Where both streams share a pipe they share the relay, which keeps their order.
                is_shared = sys.stdout is not None and os.path.sameopenfile(_STDOUT, _STDERR)
                self._start_relay(("stdout", "stderr") if is_shared else ("stderr",))

    def hand_over(self) -> None:
        """Call this once the command has started, so that the relay ends when its writers do."""
        for descriptor in set(self.redirections.values()):
            os.close(descriptor)

    def read_end(self, exit_code: int) -> tuple[bytes, bool]:
        """The end, and whether more came before it. Whatever we write next comes after it."""
        data = b""
        with suppress(OSError):
            if self._relay is not None:
                self._relay.shutdown(socket.SHUT_WR)
                _wait_for_the_reader(self._relay, exit_code)
                while piece := self._relay.recv(relay.KEPT_BYTES):
                    data += piece
            elif self._file_start is not None:
                with Path(f"/proc/self/fd/{_STDERR}").open("rb") as file:
                    file.seek(max(self._file_start, file.seek(0, os.SEEK_END) - relay.KEPT_BYTES))
                    data = file.read(relay.KEPT_BYTES)
        return data, len(data) == relay.KEPT_BYTES

    def _start_relay(self, streams: tuple[str, ...]) -> None:
        ours, theirs = socket.socketpair()
        source, entrance = os.pipe()
        has_started = relay.start(source, theirs.fileno())
        os.close(source)
        theirs.close()
        if not has_started:
            os.close(entrance)
            return
        ours.settimeout(_DRAIN_SECONDS)
        self._relay, self.redirections = ours, dict.fromkeys(streams, entrance)


def _wait_for_the_reader(line: socket.socket, exit_code: int) -> None:
    """A container's end takes the relay with it, so we wait as the job's own write would have."""
    poll = select.poll()
    poll.register(line, select.POLLIN)
    while exit_code not in _KILLED and not signal.sigpending() & TERMINATING_SIGNALS:
        if poll.poll(100):
            return
