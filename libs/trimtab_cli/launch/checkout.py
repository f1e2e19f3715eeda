"""Asks git which commit a command is about to run."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

# The command waits for git, which usually takes milliseconds. A huge tree goes unchecked.
_COMMIT_SECONDS = 5.0
_STATUS_SECONDS = 1.0


def find_commit(command: Sequence[str]) -> str:
    """The commit of the command's script, or else of the working folder. Empty if there is none."""
    scripts = (word for word in command if word.endswith((".py", ".sh")))
    folder = Path(next(filter(os.path.isfile, scripts), "")).parent
    if not (commit := _git(folder, _COMMIT_SECONDS, "rev-parse", "--verify", "HEAD")):
        return ""
    changed = _git(folder, _STATUS_SECONDS, "status", "--porcelain", "--untracked-files=no")
    return commit + (" (perhaps dirty)" if changed is None else " (dirty)" if changed else "")


def _git(folder: Path, seconds: float, *arguments: str) -> str | None:
    """None if it failed. It takes no lock, and leaves the index as it is."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
