"""One supervised process and its log."""

import logging
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from trimtab_cli.local.health import accepts_connections
from trimtab_cli.local.suite import Program
from trimtab_core import linux

log = logging.getLogger(__name__)

_MAX_LOG_BYTES = 20 * 2**20
_POLL_SECONDS = 0.05
_MAX_DELAY_SECONDS = 5.0
# A process that lived this long was not failing at its start, so it is restarted at once.
_STABLE_SECONDS = 10.0


class Child:
    """`keep_open` is a descriptor that the process inherits and holds for as long as it lives."""

    def __init__(self, program: Program, logs: Path, keep_open: int | None = None) -> None:
        self.program = program
        self.restarts = 0
        # The version of Trimtab that was installed when the process was last started.
        self.installed = ""
        self.log_file = logs / f"{program.name}.log"
        self._keep_open = keep_open
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._started_at = 0.0
        self._delay = 0.0
        self._restart_at: float | None = None

    @property
    def pid(self) -> int | None:
        """None while it is not running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        with suppress(PackageNotFoundError):  # An upgrade may be under way.
            self.installed = version("trimtab")
        with self.log_file.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                self.program.command,
                env=self.program.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[] if self._keep_open is None else [self._keep_open],
                # Ctrl-C then reaches only the supervisor, which stops things in order.
                start_new_session=True,
                preexec_fn=lambda: linux.signal_when_parent_ends(signal.SIGTERM),
            )
        self._started_at = time.monotonic()

    def wait_until_listening(self, address: str, seconds: float) -> bool:
        """Returns False if the process ends first, or the time runs out."""
        deadline = time.monotonic() + seconds
        while not accepts_connections(address):
            if self.pid is None or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def keep_running(self) -> None:
        now = time.monotonic()
        if self.pid is not None:
            self._rotate_log()
        elif self._restart_at is None:
            stable = now - self._started_at > _STABLE_SECONDS
            self._delay = 0 if stable else min(2 * self._delay + 0.1, _MAX_DELAY_SECONDS)
            self._restart_at = now + self._delay
            log.warning("%s %s; restarting it", self.program.name, self.ending())
        elif now >= self._restart_at:
            self._restart_at = None
            self.restarts += 1
            try:
                self.start()
            except OSError as error:
                log.warning("%s cannot be started: %s", self.program.name, error)

    def send_signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def ending(self) -> str:
        status = self._process.returncode if self._process else 0
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def log_tail(self) -> str:
        with self.log_file.open("rb") as output:
            output.seek(self._log_start)
            lines = output.read().decode(errors="replace").splitlines()
        # MongoDB logs its whole shutdown after the cause, which it marks as an error or fatal.
        serious = [line for line in lines if '"s":"E"' in line or '"s":"F"' in line]
        return "\n".join(line[:500] for line in (serious or lines)[-5:])

    def _rotate_log(self) -> None:
        try:
            if self.log_file.stat().st_size > _MAX_LOG_BYTES:
                shutil.copyfile(self.log_file, self.log_file.with_suffix(".log.1"))
                self.log_file.write_bytes(b"")
        except OSError:
            pass  # A log that was removed, or a full disk, is no reason to stop supervising.
