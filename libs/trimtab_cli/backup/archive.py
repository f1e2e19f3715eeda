"""The file: `manifest.json`, `mongodb/DATABASE/COLLECTION.bson`, and the folders of the home."""

import json
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from trimtab_core.errors import InvalidInputError
from trimtab_core.running_trials import RUNNING_TRIALS

# The rest of a home is made again at the next start: NATS's stream too, from the database.
FOLDERS = ("secrets", "raw-logs", "trials", "traces")
DUMP = "mongodb"

_MANIFEST = "manifest.json"
_KIND = "trimtab-backup"
_FORMAT = 1
_MAX_MANIFEST_BYTES = 2**16
_MAX_LINK_BYTES = 4096
# The database's bulk is packed numbers, on which the higher levels only spend time.
_COMPRESSION_LEVEL = 1


@dataclass(frozen=True)
class Contents:
    created_at: str
    trimtab_version: str
    documents: int
    files: int


def write(file: Path, dump: Path, documents: int, home: Path) -> Contents:
    created_at = datetime.now(UTC).isoformat(timespec="seconds")
    with file.open("wb") as output:
        with zipfile.ZipFile(
            output,
            "w",
            zipfile.ZIP_DEFLATED,
            compresslevel=_COMPRESSION_LEVEL,
            strict_timestamps=False,
        ) as archive:
            _add_folder(archive, dump, DUMP)
            files = sum(_add_folder(archive, home / name, name) for name in FOLDERS)
            contents = Contents(created_at, version("trimtab"), documents, files)
            manifest = {"kind": _KIND, "format": _FORMAT, **asdict(contents)}
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        output.flush()
        os.fsync(output.fileno())
    return contents


def read_contents(file: Path) -> Contents:
    with _opened(file) as archive:
        return _contents(archive, file)


def unpack(file: Path, into: Path) -> None:
    """Every member's checksum is verified, and nothing is written outside `into`."""
    with _opened(file) as archive:
        expected = _contents(archive, file).files
        members = [member for member in archive.infolist() if member.filename != _MANIFEST]
        found = sum(not member.filename.startswith(f"{DUMP}/") for member in members)
        if found != expected:
            raise damaged(file, f"it has {found} files of {expected}")
        # Links last, so that no file is written through one.
        for member in sorted(members, key=_is_link):
            path = _place(member, into, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source:
                if _is_link(member):
                    path.symlink_to(os.fsdecode(source.read(_MAX_LINK_BYTES)))
                    continue
                with path.open("xb") as target:
                    shutil.copyfileobj(source, target)
            path.chmod(0o600 | (member.external_attr >> 16) & 0o177)


def damaged(file: Path, reason: object) -> InvalidInputError:
    return InvalidInputError(f"FILE: {file} is damaged ({reason}); use another copy of it")


def _add_folder(archive: zipfile.ZipFile, folder: Path, name: str) -> int:
    """Trials go on meanwhile, so a file may vanish. Sockets and pipes are left out."""
    added = 0
    for parent, folders, files in os.walk(folder, onerror=_unless_vanished):
        if Path(parent) == folder and RUNNING_TRIALS in folders:
            folders.remove(RUNNING_TRIALS)
        for path in sorted(Path(parent, entry) for entry in (*folders, *files)):
            # Escaped, because a file's name is any bytes, and a member's is text.
            member = f"{name}/{quote(bytes(path.relative_to(folder)))}"
            try:
                if path.is_symlink():
                    link = zipfile.ZipInfo(member)
                    link.external_attr = stat.S_IFLNK << 16
                    archive.writestr(link, bytes(path.readlink()))
                elif path.is_file():
                    archive.write(path, member)
                else:
                    continue
            except FileNotFoundError:
                continue
            added += 1
    return added


def _unless_vanished(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    with file.open("rb") as source:
        if source.read(2) != b"PK":
            raise _foreign(file)
        try:
            with zipfile.ZipFile(source) as archive:
                if any(member.header_offset < 0 for member in archive.infolist()):
                    raise damaged(file, "a part of it is missing")
                yield archive
        except InvalidInputError:
            raise
        # zipfile has no one error for bad data, and a name that is there twice is bad data too.
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            is_cut = "not a zip file" in str(error)
            raise damaged(file, "its end is missing" if is_cut else error) from None
        except (FileExistsError, NotADirectoryError):
            raise damaged(file, "two of its files have one name") from None


def _contents(archive: zipfile.ZipFile, file: Path) -> Contents:
    try:
        with archive.open(_MANIFEST) as source:
            manifest = json.loads(source.read(_MAX_MANIFEST_BYTES))
        if manifest["kind"] != _KIND:
            raise _foreign(file)
        if manifest["format"] > _FORMAT:
            raise InvalidInputError(f"FILE: {file} is a later version's backup; upgrade Trimtab")
        return Contents(**{name: manifest[name] for name in Contents.__dataclass_fields__})
    except (KeyError, TypeError, json.JSONDecodeError):
        raise _foreign(file) from None


def _place(member: zipfile.ZipInfo, into: Path, file: Path) -> Path:
    folder, *rest = os.fsdecode(unquote_to_bytes(member.filename)).split("/")
    path = into.resolve().joinpath(folder, *rest)
    is_ours = folder in FOLDERS or (folder == DUMP and not _is_link(member))
    if not (
        is_ours
        and rest
        and {"", ".", ".."}.isdisjoint(rest)
        and path.parent.resolve() == path.parent
    ):
        raise damaged(file, f"{member.filename[:200]!r} has no place in a home")
    return path


def _is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)


def _foreign(file: Path) -> InvalidInputError:
    return InvalidInputError(f"FILE: {file} is not a backup; give one that `trimtab backup` wrote")
