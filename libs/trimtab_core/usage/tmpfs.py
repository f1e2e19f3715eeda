"""Finds the files that live in memory: those of a tmpfs, such as /dev/shm, and memfds.

No file is touched until its path shows it to be one, since a network file system may hang.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from trimtab_core import proc

_SHARED_MAPPING = re.compile(
    rb"\n(?P<start>\w+)-(?P<end>\w+) .(?P<write>.).s (?P<offset>\w+) "
    rb"(?P<major>\w+):(?P<minor>\w+) (?P<inode>\d+) +(?P<path>.*)"
)
_UNNAMED = ("/memfd:", "/dev/zero", "/SYSV", "[anon_shmem:")
_IN_FLIGHT = re.compile(rb"scm_fds:\s+[1-9]")
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_MAX_ENTRIES = 5000

# A device and an inode.
FileId = tuple[int, int]


@dataclass
class OpenFiles:
    """What some processes have open or mapped."""

    files: dict[FileId, os.stat_result] = field(default_factory=dict)
    writable: set[FileId] = field(default_factory=set)
    # How far each shared mapping reaches into its file, which may have neither name nor descriptor.
    mapped: dict[FileId, int] = field(default_factory=dict)
    # The sockets in which descriptors wait to be received.
    sockets_with_fds: set[str] = field(default_factory=set)


class Tmpfs:
    @cached_property
    def _is_tmpfs(self) -> dict[str, bool]:
        """For each mount point, whether it is a tmpfs."""
        mounts = (line.split() for line in proc.read("/proc/self/mounts").splitlines())
        return {
            os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), point)): kind == b"tmpfs"
            for _, point, kind, *_ in mounts
        }

    def used_blocks(self) -> dict[tuple[str, int], int]:
        """The blocks in use in each tmpfs that we may write to, by mount point and device."""
        used = {}
        for point, is_tmpfs in self._is_tmpfs.items():
            if is_tmpfs and os.access(point, os.W_OK):
                with suppress(OSError):
                    sizes = os.statvfs(point)
                    used[point, Path(point).stat().st_dev] = sizes.f_blocks - sizes.f_bfree
        return used

    def files_in(self, point: str) -> tuple[dict[FileId, os.stat_result], bool]:
        """The files of one tmpfs, and whether those are all, since only so many are looked at."""
        files: dict[FileId, os.stat_result] = {}
        folders, seen = [point], 0
        for folder in folders:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if (seen := seen + 1) > _MAX_ENTRIES:
                        return files, False
                    if entry.path in self._is_tmpfs:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif found := _regular_file(entry.path, follow_symlinks=False):
                        files[found.st_dev, found.st_ino] = found
        return files, True

    def add_descriptors(self, pid: int, into: OpenFiles) -> None:
        for link, target in _descriptors(pid):
            if target.startswith("socket:"):
                if _IN_FLIGHT.search(proc.read(link.replace("/fd/", "/fdinfo/"))):
                    into.sockets_with_fds.add(target)
            elif self._is_in_memory(target) and (found := _regular_file(link)):
                into.files[found.st_dev, found.st_ino] = found
                # The link's own mode is the one that the file was opened with.
                with suppress(OSError):
                    if os.lstat(link).st_mode & stat.S_IWUSR:
                        into.writable.add((found.st_dev, found.st_ino))

    def add_mappings(self, pid: int, into: OpenFiles) -> None:
        for match in _SHARED_MAPPING.finditer(b"\n" + proc.read(f"/proc/{pid}/maps")):
            numbers = match.group("start", "end", "offset", "major", "minor")
            start, end, offset, major, minor = (int(each, 16) for each in numbers)
            path = os.fsdecode(match["path"])
            # A single page is a semaphore, of which a data loader has dozens.
            if end - start <= proc.PAGE_BYTES or not self._is_in_memory(path):
                continue
            key = os.makedev(major, minor), int(match["inode"])
            into.mapped[key] = max(into.mapped.get(key, 0), offset + end - start)
            if match["write"] == b"w":
                into.writable.add(key)
            found = into.files.get(key) or _regular_file(path)
            if found and (found.st_dev, found.st_ino) == key:
                into.files[key] = found

    def _is_in_memory(self, path: str) -> bool:
        if path.startswith(_UNNAMED):
            return True
        while path and path not in self._is_tmpfs:
            path = path.rpartition("/")[0]
        return self._is_tmpfs.get(path or "/", False)


def system_v_segments() -> Iterator[tuple[int, int, int]]:
    """Each segment's id, the pid that made it, and its size."""
    for line in proc.read("/proc/sysvipc/shm").splitlines()[1:]:
        _, segment, _, size, creator, *_ = line.split()
        yield int(segment), int(creator), int(size)


def _descriptors(pid: int) -> Iterator[tuple[str, str]]:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                yield entry.path, os.readlink(entry.path)  # noqa: PTH115 (the target is no path)


def _regular_file(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    with suppress(OSError):
        found = os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116 (twice as fast)
        return found if stat.S_ISREG(found.st_mode) else None
    return None
