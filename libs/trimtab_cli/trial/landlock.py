"""Guards files where mount namespaces are forbidden, as in most containers.

The job runs in a copy of its working directory, and Landlock refuses its writes anywhere else. A
job that needs such a write fails, and the file is left as it was.
"""

import ctypes
import os
import shutil
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
# Earlier versions let any file be truncated.
_LEAST_VERSION = 3
# Writing to a file, and then each way to remove, make, move or truncate one.
_WRITES = 1 << 1 | sum(1 << bit for bit in range(4, 15))
# Drivers, loaders' shared memory and threads' names need these.
_SYSTEM = (Path("/dev"), Path("/proc"))
_MOST_ENTRIES = 20_000
_MOST_BYTES = 2**30
# A link to these will do, since no job writes its outputs there.
_NOT_COPIED = (".git", "__pycache__", "site-packages", "node_modules")


def copy_in(scratch: Path) -> Path:
    """Where the copy of the working directory is."""
    return scratch / "copy" / Path.cwd().name


def enter(scratch: Path, shared: Sequence[Path]) -> None:
    """Confines this process and moves it into the copy. Raises OSError if it cannot."""
    if _libc.syscall(_CREATE_RULESET, None, 0, 1) < _LEAST_VERSION:
        raise OSError("Landlock is missing, or older than Linux 6.2's")
    here, copy = Path.cwd(), copy_in(scratch)
    if here.is_relative_to("/dev"):
        raise OSError("Landlock cannot guard a working directory in /dev")
    _copy(here, copy, scratch)
    rules = _call(_CREATE_RULESET, struct.pack("Q", _WRITES), 8, 0)
    for path in (scratch, *_SYSTEM, *shared):
        folder = os.open(path, os.O_PATH)
        _call(_ADD_RULE, rules, 1, struct.pack("=Qi", _WRITES, folder), 0)
    _libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call(_RESTRICT_SELF, rules, 0)
    os.chdir(copy)


def _copy(here: Path, copy: Path, scratch: Path) -> None:
    """Copies what lies nearest the top. The rest is linked, and so can be read but not changed."""
    copy.mkdir(parents=True)
    # Paths such as ../data still lead where they did.
    with suppress(OSError):
        for sibling in here.parent.iterdir():
            if sibling != here:
                (copy.parent / sibling.name).symlink_to(sibling)
    folders, entries, room = deque([here]), 0, _MOST_BYTES
    while folders:
        for path in folders.popleft().iterdir():
            target, entries = copy / path.relative_to(here), entries + 1
            is_copied = entries < _MOST_ENTRIES and os.access(path, os.R_OK | os.W_OK)
            if path.is_symlink():
                stays_inside = path.resolve().is_relative_to(here)
                target.symlink_to(path.readlink() if stays_inside else path)
            elif is_copied and path.is_dir() and path.name not in _NOT_COPIED and path != scratch:
                target.mkdir()
                folders.append(path)
            elif is_copied and path.is_file() and path.stat().st_size <= room:
                room -= path.stat().st_size
                shutil.copy2(path, target)
            else:
                target.symlink_to(path)


def _call(number: int, *arguments: object) -> int:
    result: int = _libc.syscall(number, *arguments)
    if result < 0:
        raise OSError(f"Landlock refused ({os.strerror(ctypes.get_errno())})")
    return result
