"""The folder in which the local services keep their state, and what clients find there."""

import fcntl
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def find(cls) -> "Home":
        if chosen := os.environ.get("TRIMTAB_HOME"):
            return cls(Path(chosen).expanduser().absolute())
        data = os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser()
        return cls(Path(data, "trimtab"))

    @property
    def secrets(self) -> Path:
        return self.root / "secrets"

    @property
    def private(self) -> Path:
        """What experiments' trials need and no backup holds, in a file for each."""
        return self.root / "private"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def run(self) -> Path:
        """Files that mean something only while the services are up."""
        return self.root / "run"

    @property
    def lock_file(self) -> Path:
        return self.run / "lock"

    @property
    def state_file(self) -> Path:
        return self.run / "state.json"

    def token_file(self, role: str) -> Path:
        return self.secrets / f"{role}-token"

    def is_up(self) -> bool:
        """Whether a supervisor holds the lock. Unlike a pid, a lock cannot go stale."""
        try:
            with self.lock_file.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def state(self) -> dict[str, Any] | None:
        """What the running supervisor last wrote, or None if there is none within reach.

        Machines may share a home. On the others, a loopback address is somebody else's.
        """
        state = self._read_state()
        return state if state and (state.get("is_shared") or not _is_foreign(state)) else None

    def other_host(self) -> str | None:
        """The machine on which this home's services run, if that is not this one."""
        state = self._read_state()
        return str(state["host"]) if state and _is_foreign(state) else None

    def _read_state(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.state_file.read_bytes())) if self.is_up() else None
        except (OSError, ValueError):
            return None


def machine_id() -> str:
    """Unlike the host's name, it is the same in a container, and cannot change under a process."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _is_foreign(state: dict[str, Any]) -> bool:
    return "machine" in state and state["machine"] != machine_id()
