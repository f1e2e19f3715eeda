"""Stores trials' output. Only the start and the end of a long log are kept."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from trimtab_core.masking import Masker
from trimtab_core.units import format_bytes
from trimtab_runtime.store import Bulk, Index, Store

_HEAD_BYTES = 2**20
_TAIL_BYTES = 256 * 2**10
_HEADING = b"[trimtab: "


class Logs:
    def __init__(self, store: Store) -> None:
        # Unjournaled, because the journal keeps order: a trial's end is saved after its log.
        self._chunks = store.collection(
            "logs",
            indexes=[
                Index([("trial", 1), ("end", 1)]),
                Index([("experiment_uid", 1)]),
                Index([("end", 1)]),
            ],
            journaled=False,
            # A position counts on from the time at which its writer began.
            bulk=Bulk(0.15, age="end", name="trial"),
        )

    async def put(self, log: "LogWriter", key: int, end: int, data: bytes) -> None:
        fields = {"trial": log.trial, "experiment_uid": log.experiment_uid, "end": end}
        await self._chunks.update(
            {"_id": f"{log.trial}/{key}"}, {"$set": {**fields, "data": data}}, upsert=True
        )

    async def read(self, trial: str, after: int = 0) -> AsyncIterator[tuple[int, bytes]]:
        """The output past a position, each piece with the position at its end."""
        query = {"trial": trial, "end": {"$gt": after}}
        async for chunk in self._chunks.scan(query, sort=[("end", 1)]):
            data, end = chunk["data"], chunk["end"]
            gap = end - len(data) - after
            # Each writer starts at the clock's time, so between two the gap is no count of bytes.
            if gap > 0 and chunk["_id"].rpartition("/")[2].startswith("-"):
                data = f"\n[trimtab: {format_bytes(gap)} of output left out]\n".encode() + data
            yield end, data[max(0, -gap) :]
            after = end

    async def rewrite(self, experiment_uid: str, change: Callable[[bytes], bytes]) -> None:
        async for chunk in self._chunks.scan({"experiment_uid": experiment_uid}):
            if (data := change(chunk["data"])) != chunk["data"]:
                await self._chunks.update({"_id": chunk["_id"]}, {"$set": {"data": data}})

    async def rename(self, experiment_uid: str, trial: str, new_name: str) -> None:
        await self._chunks.update_many(
            {"trial": trial, "experiment_uid": experiment_uid}, {"$set": {"trial": new_name}}
        )

    async def delete(self, experiment_uid: str) -> None:
        await self._chunks.delete({"experiment_uid": experiment_uid})


class LogWriter:
    """The head is stored in chunks as it grows, and the tail as one chunk that is replaced."""

    def __init__(self, logs: Logs, trial: str, experiment_uid: str) -> None:
        self.trial = trial
        self.experiment_uid = experiment_uid
        self.masker = Masker()
        self._logs = logs
        # Masking waits for a flush, so that it costs nothing for output that will be left out.
        self._unmasked = bytearray()
        self._start = self._stored = self._end = time.time_ns()
        self._head = bytearray()
        self._tail = bytearray()
        self._repeats: Counter[bytes] = Counter()

    async def expect_repeats(self) -> None:
        """The latest run's output is about to come again from its start: skip what is stored."""
        stored = b"".join([data async for _, data in self._logs.read(self.trial)])
        self._repeats = Counter(stored.rpartition(_HEADING)[2].splitlines(keepends=True))

    def heading(self, text: str) -> None:
        self._take_in()
        self._repeats.clear()
        self.write(_HEADING + f"{text}]\n".encode())

    def write(self, lines: bytes) -> None:
        self._unmasked += lines
        if len(self._unmasked) <= 2 * _TAIL_BYTES:
            return
        if self._end - self._start < _HEAD_BYTES or self._repeats:
            self._take_in()
        else:
            # More than a tail stays, so the rest of a secret that this cut splits is dropped later.
            left_out = len(self._unmasked) - _TAIL_BYTES - _TAIL_BYTES // 2
            del self._unmasked[:left_out]
            self._tail.clear()
            self._end += left_out

    def _take_in(self) -> None:
        data = self.masker.output(bytes(self._unmasked))
        self._unmasked.clear()
        if self._repeats:
            data = b"".join(line for line in data.splitlines(keepends=True) if self._is_new(line))
        room = max(0, _HEAD_BYTES - (self._end - self._start))
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_TAIL_BYTES]
        self._end += len(data)

    async def flush(self) -> None:
        """Store what has been written. One task at a time may call this, again after a failure."""
        self._take_in()
        if head := bytes(self._head):
            await self._logs.put(self, self._stored, self._stored + len(head), head)
            self._stored += len(head)
            del self._head[: len(head)]
        if self._tail and not self._head and self._stored < (end := self._end):
            await self._logs.put(self, -self._start, end, bytes(self._tail))
            self._stored = end

    def _is_new(self, line: bytes) -> bool:
        if line not in self._repeats:
            return True
        self._repeats[line] -= 1
        if not self._repeats[line]:
            del self._repeats[line]
        return False
