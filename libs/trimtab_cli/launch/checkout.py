"""Asks git which commit a command is about to run."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

# The command waits for git, so a tree that takes longer to check goes unchecked.
_GIT_SECONDS = 0.5


def find_commit(command: Sequence[str]) -> str:
    """The commit of the command's script, or else of the working folder. Empty if there is none."""
    scripts = (word for word in command if word.endswith((".py", ".sh")))
    folder = Path(next(filter(os.path.isfile, scripts), "")).parent
    if not (commit := _git(folder, "rev-parse", "--verify", "HEAD")):
        return ""
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return commit + (" (perhaps dirty)" if changed is None else " (dirty)" if changed else "")


def _git(folder: Path, *arguments: str) -> str | None:
    """None if it failed. It takes no lock, and leaves the index as it is."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
