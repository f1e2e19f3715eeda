"""Where a launcher keeps the Flight Recorder dumps of the last few hangs."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

KEPT_HANGS = 8
_PREFIX = "trimtab-hang-"


def folder_for(hang_id: str) -> Path:
    """Makes a folder that only this user can read, and deletes the user's oldest such folders."""
    folder = Path(tempfile.gettempdir(), _PREFIX + hang_id)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder.lstat()):
        raise PermissionError(f"{folder} exists, and is not private to this user")
    others = []
    for each in folder.parent.glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError):  # Another launcher may be deleting it.
            if each != folder and _is_private(status := each.lstat()):
                others.append((status.st_mtime, each))
    for _, each in sorted(others, reverse=True)[KEPT_HANGS - 1 :]:
        shutil.rmtree(each, ignore_errors=True)
    return folder


def _is_private(status: os.stat_result) -> bool:
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return is_ours and not status.st_mode & 0o077
