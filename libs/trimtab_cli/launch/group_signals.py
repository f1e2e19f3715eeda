"""Tells a signal that was sent to our process group from one that was sent to us alone."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path


class GroupSignals:
    """Keeps an idle process in our group with its signals blocked, so that they stay pending.

    The command has had such a signal already, as from Ctrl-C or `kill %1`. Passing it on would
    make two, and many trainers save a checkpoint at the first and give up at the second.
    """

    def __init__(self) -> None:
        self._seen = 0
        self._process = self._start()

    def take(self, number: int) -> bool:
        """Whether the group has had this signal since the last time that we asked about it."""
        if pending := self._pending():
            self._seen |= pending
            # A pending signal cannot be cleared from outside, so a new process takes over.
            self.close()
            self._process = self._start()
        bit = 1 << (number - 1)
        seen, self._seen = self._seen & bit, self._seen & ~bit
        return bool(seen)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def _pending(self) -> int:
        with suppress(OSError):
            status = Path(f"/proc/{self._process.pid}/status").read_text() if self._process else ""
            if match := re.search(r"ShdPnd:\s+(\w+)", status):
                return int(match[1], 16)
        return 0

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        with suppress(OSError):
            quiet = subprocess.DEVNULL
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={"PATH": os.defpath}
            )
        return None
