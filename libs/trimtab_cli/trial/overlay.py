"""Gives a process a private copy-on-write view of every file system, in a mount namespace.

The job reads its files as they are, and reads back what it writes, but each change lands in a
scratch folder. The kernel does this for every writer and every child, and a kill cannot undo it.
"""

import ctypes
import heapq
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 4096, 8192, 16384, 1 << 18
# A namespace without privileges may not drop these from a mount.
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
# These hold devices, the kernel's own files and daemons' sockets, and no job's outputs.
_SYSTEM = (Path("/proc"), Path("/sys"), Path("/dev"), Path("/run"))
_NOT_STORAGE = ("devpts", "devtmpfs", "mqueue", "hugetlbfs", "nsfs", "proc", "sysfs", "autofs")
# A container has single files mounted in these. Their neighbours are not worth a copy.
_INSTALLED = ("/usr/lib", "/usr/bin", "/usr/sbin", "/usr/share", "/etc", "/lib", "/bin", "/sbin")
_MOST_COPIED_BYTES = 2**28
_MOST_PREPARED_FOLDERS, _MOST_SEEN_FILES, _MOST_PREPARED_FILES = 2000, 20_000, 500


def enter(scratch: Path, likely: Iterable[Path], shared: Sequence[Path]) -> None:
    """Moves this process, which must have one thread, into the view. Raises OSError if it cannot.

    The job is `likely` to write beneath some folders, and its writes to the `shared` ones are real.
    """
    here, likely = Path.cwd(), list(likely)
    prepared = _to_prepare(here, likely)
    is_writable = os.access(here, os.W_OK)
    is_privileged = _unshare()
    root = scratch / "root"
    root.mkdir()
    _mount("", Path("/"), flags=_RECURSIVE | _PRIVATE)
    view = _View(scratch, root, prepared, is_privileged)
    view.cover(Path("/"))
    # A socket's file leads nowhere when it is seen through an overlay.
    for path in (*shared, *_sockets()):
        with suppress(OSError):
            _mount(path, view.inside(path), flags=_BIND)
    if not view.inside(here).is_dir() or is_writable != os.access(view.inside(here), os.W_OK):
        raise OSError(f"no overlay can be laid on {here}")
    os.chdir(root)
    _mount(".", Path("/"), flags=_MOVE)
    os.chroot(".")
    os.chdir(here)


def changed_files(scratch: Path) -> Iterable[str]:
    """The paths that a job wrote or removed."""
    for layer in scratch.glob("layers/*"):
        with suppress(OSError):
            covered = (layer / "covers").readlink()
            for folder, _, names in os.walk(layer / "upper"):
                inside = covered / Path(folder).relative_to(layer / "upper")
                changed = (each for each in names if _differs(Path(folder, each), inside / each))
                yield from (str(inside / name) for name in changed)


def _differs(copy: Path, original: Path) -> bool:
    with suppress(OSError):
        return copy.lstat().st_mtime_ns != original.lstat().st_mtime_ns
    return True


class _View:
    def __init__(self, scratch: Path, root: Path, prepared: set[Path], is_privileged: bool) -> None:
        self._scratch, self._root, self._prepared = scratch, root, prepared
        self._options = "" if is_privileged else ",userxattr"
        self._mounts = mounts()
        self._numbers = count()
        self._copied_bytes = 0

    def inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def cover(self, path: Path) -> None:
        """Makes a file or a folder, and all that is mounted beneath it, appear in the view."""
        target = self.inside(path)
        beneath = [each for each in self._mounts if path in each.parents]
        if path in _SYSTEM:
            _mount(path, target, flags=_BIND | _RECURSIVE)
            beneath = [each for each in beneath if self._is_storage(each)]
        elif not path.is_dir():
            self._cover_file(path)
        elif not beneath and os.statvfs(path).f_flag & os.ST_RDONLY:
            _mount(path, target, flags=_BIND)
        elif not self._lay_overlay(path):
            if beneath:
                self._rebuild(path)
            else:
                _bind_read_only(path, target)
            return
        for each in beneath:
            if not any(other in each.parents for other in beneath):
                # What this user cannot reach needs no cover.
                with suppress(PermissionError, FileNotFoundError):
                    each.stat()
                    self.cover(each)

    def _is_storage(self, mount: Path) -> bool:
        is_outside_the_kernel = mount.is_relative_to("/dev") or mount.is_relative_to("/run")
        return (
            is_outside_the_kernel
            and self._mounts[mount] not in _NOT_STORAGE
            and (
                os.path.isdir(mount)  # noqa: PTH112 - It gives False where Path would raise.
            )
        )

    def _lay_overlay(self, path: Path) -> bool:
        layer = self._scratch / "layers" / str(next(self._numbers))
        layer.mkdir(parents=True)
        try:
            if self._mounts.get(path) == "tmpfs":
                # What the job keeps in memory stays in memory, and has the same room.
                room = max(shutil.disk_usage(path).free, 2**20)
                _mount("tmpfs", layer, "tmpfs", options=f"size={room}")
            (layer / "covers").symlink_to(path)
            (layer / "work").mkdir()
            for each in sorted({path, *filter(lambda p: path in p.parents, self._prepared)}):
                _make_like(each, layer / "upper" / each.relative_to(path))
            # The options have no room for a comma or a colon, so no real path goes in them.
            os.chdir(layer)
            options = f"lowerdir=covers,upperdir=upper,workdir=work{self._options}"
            _mount("overlay", self.inside(path), "overlay", options=options)
        except OSError:
            return False
        return True

    def _rebuild(self, path: Path) -> None:
        """Without privileges, a folder that has mounts beneath it is covered entry by entry."""
        folder = self._scratch / "layers" / str(next(self._numbers))
        folder.mkdir(parents=True)
        _mount(folder, self.inside(path), flags=_BIND)
        names = {m.relative_to(path).parts[0] for m in self._mounts if path in m.parents}
        with suppress(PermissionError):
            names.update(each.name for each in path.iterdir())
        for entry in (path / name for name in sorted(names)):
            with suppress(PermissionError, FileNotFoundError):
                if entry.is_symlink():
                    self.inside(entry).symlink_to(entry.readlink())
                    continue
                if entry.is_dir():
                    self.inside(entry).mkdir()
                self.cover(entry)

    def _cover_file(self, path: Path) -> None:
        """One file can have no overlay, so it is copied. A large one becomes read-only."""
        target, about = self.inside(path), path.stat()
        is_copied = (
            stat.S_ISREG(about.st_mode)
            and os.access(path, os.R_OK | os.W_OK)
            and not str(path).startswith(_INSTALLED)
            and self._copied_bytes + about.st_size <= _MOST_COPIED_BYTES
        )
        if is_copied:
            self._copied_bytes += about.st_size
            shutil.copy2(path, target)
            return
        if not target.exists():
            target.touch()
        _bind_read_only(path, target)


def _unshare() -> bool:
    """Returns whether the process had the privilege, and so needed no user namespace."""
    uid, gid = os.geteuid(), os.getegid()
    new_mounts, new_user = 0x20000, 0x10000000
    if _libc.unshare(new_mounts) == 0:
        return Path("/proc/self/uid_map").read_text().split()[-1] == str(2**32 - 1)
    _check(_libc.unshare(new_mounts | new_user), "a user namespace")
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    return False


def _to_prepare(here: Path, likely: Sequence[Path]) -> set[Path]:
    """In a user namespace, an overlay cannot copy up what belongs to another user or group."""
    folders = {each for path in (here, *likely) for each in (path, *path.parents)}
    files: set[Path] = set()
    for top in (here, *likely):
        if os.access(top, os.W_OK) and os.geteuid() and top.stat().st_mode & stat.S_ISGID:
            for folder, _, names in islice(os.walk(top), _MOST_PREPARED_FOLDERS):
                folders.add(Path(folder))
                files.update(Path(folder, name) for name in names[: _MOST_SEEN_FILES - len(files)])
    return {*filter(os.path.isdir, folders), *_likely_outputs(files)}


def _likely_outputs(files: Iterable[Path]) -> Iterator[Path]:
    """The newest of the files that this user may change, as many as are quick to copy."""
    found = []
    for file in files:
        with suppress(OSError):
            if stat.S_ISREG((about := file.lstat()).st_mode) and os.access(file, os.R_OK | os.W_OK):
                found.append((about.st_mtime, about.st_size, file))
    room = _MOST_COPIED_BYTES
    for _, size, file in heapq.nlargest(_MOST_PREPARED_FILES, found):
        if size <= room:
            room -= size
            yield file


def _make_like(original: Path, copy: Path) -> None:
    about = original.stat()
    if stat.S_ISREG(about.st_mode):
        shutil.copy2(original, copy)
        return
    copy.mkdir()
    with suppress(OSError):
        os.chown(copy, about.st_uid, about.st_gid)
    copy.chmod(stat.S_IMODE(about.st_mode) | stat.S_IRWXU)


def mounts() -> dict[Path, str]:
    """Each mount point, with the type of its file system."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split()
        path = re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), point)
        found[Path(os.fsdecode(path))] = kind.decode()
    return found


def _sockets() -> set[Path]:
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = {Path("/" + line.partition(" /")[2]) for line in lines if " /" in line}
    found = set()
    for path in paths:
        with suppress(OSError):
            found.update([path.resolve()] * path.is_socket())
    return found


def _bind_read_only(path: Path, target: Path) -> None:
    _mount(path, target, flags=_BIND)
    kept = os.statvfs(path).f_flag & _KEPT_FLAGS
    if _libc.mount(None, bytes(target), None, _REMOUNT | _BIND | _READ_ONLY | kept, None):
        # This is no PermissionError, which callers pass over, since the path is writable now.
        raise OSError(f"{path} cannot be made read-only")


def _mount(
    source: Path | str, target: Path, kind: str = "", *, flags: int = 0, options: str = ""
) -> None:
    texts = [os.fsencode(each) for each in (source, target, kind)]
    _check(_libc.mount(*texts, ctypes.c_ulong(flags), options.encode()), f"a mount on {target}")


def _check(result: int, what: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{what} was refused ({os.strerror(number)})")
