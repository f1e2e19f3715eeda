"""Keeps what a probe last said of a step that is overdue, and its Flight Recorder's dumps."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.probe.channel import Message
from trimtab_protos.native import collector as native

# Of each group, the collector gets so many of the oldest unfinished entries and of the last ones.
_ENTRIES_SENT = 64
_MAX_BYTES_SENT = 2**17
_BACKENDS = ("nccl", "gloo")


class Stalls:
    def __init__(self) -> None:
        self._stall: Message | None = None
        self._active_at = -float("inf")
        self._has_stepped = False
        self._unsaved: Sequence[str] = ()
        self._trimmed: list[bytes] = []

    @property
    def is_stalled(self) -> bool:
        return self._stall is not None

    @property
    def inactive_seconds(self) -> float:
        """As the probe last said; 0 if no step is overdue."""
        return self._stall["inactive_seconds"] if self._stall else 0.0

    @property
    def has_unsaved_dumps(self) -> bool:
        return bool(self._unsaved)

    @property
    def quiet_seconds(self) -> float:
        """Since the rank last showed progress. One that is frozen shows none."""
        return time.monotonic() - self._active_at

    def take(self, records: Message) -> None:
        stall = self._stall = records["stall"]
        self._has_stepped |= bool(records["steps"])
        if self._has_stepped:
            self._active_at = time.monotonic() - self.inactive_seconds
        dumps = stall.pop("dumps", []) if stall else []
        if dumps is not None:
            self._trimmed = list(map(_trimmed, dumps))
            self._unsaved = dumps if any(self._trimmed) else ()

    def fill(self, status: native.RankStatus) -> None:
        if self._stall is not None:
            status.stall.CopyFrom(native.Stall(**self._stall, dumps=self._trimmed))

    def save_dumps(self, folder: Path, rank: int) -> list[Path]:
        """Writes whole dumps that are not yet saved, and returns a folder for each backend."""
        dumps, self._unsaved = self._unsaved, ()
        folders = []
        for backend, dump, trimmed in zip(_BACKENDS, dumps, self._trimmed, strict=False):
            if trimmed:
                folders.append(folder / backend)
                folders[-1].mkdir(mode=0o700, exist_ok=True)
                file = folders[-1] / f"rank_{rank}.json"
                file.touch(mode=0o600)
                file.write_text(dump)
        return folders


def _trimmed(dump: str) -> bytes:
    """Empty if no collective was recorded."""
    whole = json.loads(dump or "{}")
    if not (entries := whole.get("entries")):
        return b""
    unfinished = [each for each in entries if not each.get("retired")]
    kept = _first_of_each_group(unfinished) | _first_of_each_group(entries[::-1])
    whole["entries"] = [each for each in entries if id(each) in kept]
    packed = zlib.compress(json.dumps(whole).encode())
    return packed if len(packed) <= _MAX_BYTES_SENT else b""


def _first_of_each_group(entries: Sequence[dict[str, Any]]) -> set[int]:
    counts: Counter[object] = Counter()
    kept = set()
    for entry in entries:
        counts[entry.get("pg_id")] += 1
        if counts[entry.get("pg_id")] <= _ENTRIES_SENT:
            kept.add(id(entry))
    return kept
