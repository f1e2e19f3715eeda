"""Writes spans to disk in the marker format of MindCluster's workers."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from trimtab.probe.spans import Label, SpanRecord
from trimtab_core import switches
from trimtab_core.names import escape
from trimtab_core.units import parse_bytes

_MOUNTED_FOLDER = Path("/user/cluster-info/profiling")
_DEFAULT_MAX_BYTES = 5000 * 10**6
_FILE_BYTES = 10 * 2**20
_CHECK_SECONDS = 60.0
_MAX_SPAN_BYTES = 1000
_HOST_FLAGS = (2, 4)
_DEVICE_FLAGS = (16, 32)
_DEFAULT_DOMAIN_ON_HOST = (switches.DATA_LOADER, switches.CHECKPOINT)


class MarkerFiles:
    """Files are ROOT/RUN/RANK/UNIX_SECONDS, and the cap is for each RUN."""

    def __init__(self, root: Path, rank: int, max_bytes: int, pid: int = 0) -> None:
        self._root = root
        self._rank = rank
        self._pid = pid
        self._max_bytes = max_bytes
        self._file_bytes = min(_FILE_BYTES, max_bytes // 20)
        self._file: Path | None = None
        self._checked_at = 0.0
        # From the clock, so that the ids of a restarted rank do not repeat.
        self._next_id = time.time_ns() // 1000

    @classmethod
    def of_rank(
        cls, rank: int, pid: int, environment: Mapping[str, str], folder: Path
    ) -> "MarkerFiles | None":
        """`environment` and `folder` are the rank's own."""
        chosen = environment.get("TRIMTAB_TRACE_DIR", "")
        if chosen.lower() == "off" or not (chosen or _MOUNTED_FOLDER.is_dir()):
            return None
        size = environment.get("TRIMTAB_TRACE_MAX_SIZE")
        max_bytes = parse_bytes(size, "TRIMTAB_TRACE_MAX_SIZE") if size else _DEFAULT_MAX_BYTES
        return cls(folder / chosen if chosen else _MOUNTED_FOLDER, rank, max_bytes, pid)

    def write(self, run_id: str, spans: Sequence[SpanRecord], clock_offset_ns: int) -> None:
        folder = self._root / escape(run_id)[:255] / str(self._rank)
        # Few and large writes, since each system call hands the interpreter over.
        at_once = max(1, self._file_bytes // _MAX_SPAN_BYTES)
        for first in range(0, len(spans), at_once):
            text = "".join(self._lines(spans[first : first + at_once], clock_offset_ns))
            file = self._file
            if file is None or file.parent != folder or not 0 < _size(file) < self._file_bytes:
                file = self._file = _new_file(folder, after=file)
                self._checked_at = 0.0
            with file.open("ab") as output:
                output.write(text.encode())
            if not self._checked_at or time.monotonic() - self._checked_at > _CHECK_SECONDS:
                self._checked_at = time.monotonic()
                self._make_room(folder.parent)

    def _lines(self, spans: Sequence[SpanRecord], clock_offset_ns: int) -> Iterator[str]:
        for label, step, start, duration, thread in spans:
            opening, closing, middle, name, domain = _constant_parts(label, self._pid, thread)
            if label.switch == switches.STEP:
                name = f'"step {step}"'
            start += clock_offset_ns
            self._next_id += 1
            rest = f',"Id":{self._next_id}{middle}'
            yield f'{opening}{start}{rest}{name}{domain}{closing}{start + duration}{rest}""{domain}'

    def _make_room(self, run_folder: Path) -> None:
        """Delete the run's oldest files, leaving room for the one being written to fill."""
        files = []
        for file in run_folder.glob("[0-9]*/[0-9]*"):
            if file.name.isdecimal() and len(file.name) == 10 and file.parent.name.isdecimal():
                with suppress(OSError):
                    status = file.stat()
                    files.append((status.st_mtime_ns, file, status.st_size))
        excess = sum(size for *_, size in files) + 2 * self._file_bytes - self._max_bytes
        for _, file, size in sorted(files):
            if excess <= 0:
                return
            with suppress(OSError):
                if file != self._file and _holds_markers(file):
                    file.unlink()
                    excess -= size


@lru_cache(maxsize=1024)
def _constant_parts(label: Label, pid: int, thread: int) -> tuple[str, str, str, str, str]:
    name, domain = label.name, "default"
    if label.switch == switches.COMMUNICATION:
        domain = "communication"
        name = json.dumps(
            {
                "opName": label.name,
                "groupName": label.group,
                "dataType": label.data_type,
                "count": str(label.elements),
                "streamId": "0",
            }
        )
    opening, closing = (
        f'{{"Kind":1,"Flag":{flag},"SourceKind":{int(label.device)},"Timestamp":'
        for flag in (_HOST_FLAGS if label.switch in _DEFAULT_DOMAIN_ON_HOST else _DEVICE_FLAGS)
    )
    owner = {
        "Pt": {"ProcessId": pid, "ThreadId": thread},
        "Ds": {"DeviceId": 0, "StreamId": 0},
    }
    middle = f',"MsptiObjectId":{json.dumps(owner, separators=(",", ":"))},"Name":'
    return opening, closing, middle, json.dumps(name), f',"Domain":"{domain}"}}\n'


def _new_file(folder: Path, after: Path | None) -> Path:
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    second = max(int(time.time()), int(after.name) + 1 if after else 0)
    while True:
        with suppress(FileExistsError):
            (folder / str(second)).touch(mode=0o644, exist_ok=False)
            return folder / str(second)
        second += 1


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _holds_markers(file: Path) -> bool:
    """Whether we wrote the file. The folder is the user's choice, and may hold others."""
    with file.open("rb") as opened:
        return opened.read(7) == b'{"Kind"'
