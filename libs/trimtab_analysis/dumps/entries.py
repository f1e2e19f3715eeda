"""A dump's entries, and which of them are finished, which their `state` alone does not tell."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trimtab_analysis.dumps.progress import RECEIVE, SEND
from trimtab_core.frames import NATIVE, PYTHON, Frame

_BATCH = "coalesced"
# Such as "nccl:_all_gather_base" or "nccl:recv 2<-3", whose ranks are places within the group.
_NAME = re.compile(r"(?:(\w+):)?_?(\w*)(?: \d+(?:->|<-)(\d+))?")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/.]+)|(?:^|/)(torch)/(?:distributed|nn|auto)")
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[.\d]*/|^<frozen")
_OUR_FRAME = re.compile(r"/trimtab/(?:_\w+|integrations|probe)\b")
_MOST_FRAMES = 60
_MOST_TENSORS = _MOST_DIMENSIONS = 8


class Status(NamedTuple):
    """A group's counts. After a send or receive, NCCL gives that one's number in their place."""

    enqueued: int
    completed: int


@dataclass(slots=True)
class Entry:
    group: str
    description: str
    # The group's number on this rank.
    group_id: int
    backend: str
    name: str
    # The number of this collective or, for a send or receive, of the last one before it.
    number: int
    transfer_number: int
    is_transfer: bool
    # The other end's place within the group.
    peer: int | None
    is_finished: bool
    has_started: bool
    created_seconds: float
    timeout_seconds: float
    record: dict[str, Any] = field(repr=False)
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    stack: tuple[Frame, ...] = ()

    @property
    def hides_failure(self) -> bool:
        """Gloo retires an operation that timed out just as it does one that succeeded."""
        return self.backend == "gloo"

    def detailed(self) -> "Entry":
        """With the parts that are slow to read, and without the record that they came from."""
        sizes = (self.record.get("input_sizes") or [])[:_MOST_TENSORS]
        dtypes = (self.record.get("input_dtypes") or [])[:_MOST_TENSORS]
        frames = (self.record.get("frames") or [])[:_MOST_FRAMES]
        stack = (_frame(f["name"][-200:], f["filename"][-400:], int(f["line"])) for f in frames)
        return replace(
            self,
            record={},
            shapes=tuple(tuple(map(_count, each[:_MOST_DIMENSIONS])) for each in sizes),
            dtypes=tuple(_printable(each[:40]) for each in dtypes),
            stack=tuple(filter(None, stack))[::-1],
        )


def read_entry(record: dict[str, Any]) -> Entry:
    group_id = _count(record.get("pg_id", 0))
    group, description = record.get("process_group") or (str(group_id), "")
    parts = _NAME.match(record["profiling_name"][:100])
    backend, name, peer = parts.groups("") if parts else ("", "", "")
    state = record.get("state")
    return Entry(
        _printable(group[:100]),
        _printable(description[:100]),
        group_id,
        backend,
        name,
        # Before version 2.0 of the format, one number counted everything.
        number=_count(record["collective_seq_id" if "seq_id" not in record else "seq_id"]),
        transfer_number=_count(record.get("p2p_seq_id", 0)),
        is_transfer=name in (SEND, RECEIVE) or bool(record.get("is_p2p")),
        peer=int(peer) if peer else None,
        # NCCL retires without completing only what has timed out. Gloo never sets a state.
        is_finished=state == "completed" or (backend == "gloo" and bool(record.get("retired"))),
        has_started=state == "started",
        created_seconds=_count(record.get("time_created_ns", 0)) / 1e9,
        timeout_seconds=_count(record.get("timeout_ms", 0)) / 1e3,
        record=record,
    )


def settle(entries: Sequence[Entry], statuses: Mapping[int, Status]) -> list[Entry]:
    """Finishes what other evidence shows to be over, and leaves one entry for each operation."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[entry.group].append(entry)
    spare: set[int] = set()
    for own in groups.values():
        if not own[0].hides_failure:
            spare.update(map(id, _close_batches(own)))
            _finish_passed(own, statuses.get(own[-1].group_id, Status(0, 0)))
    return [entry for entry in entries if id(entry) not in spare]


def _close_batches(entries: Sequence[Entry]) -> list[Entry]:
    """The operations of a batch stay "scheduled" for ever. The entry that ends it has their state.

    Returns the entries that say nothing more: the end of a batch of sends and receives, and the
    parts of a batch of collectives, which share one number.
    """
    spare: list[Entry] = []
    batch: list[Entry] = []
    for entry in entries:
        if batch and (batch[0].number, batch[0].transfer_number) != (
            entry.number,
            entry.transfer_number,
        ):
            batch = []
        if entry.name == _BATCH or (batch and entry.name.endswith(_BATCH)):
            for part in batch:
                part.is_finished, part.has_started = entry.is_finished, entry.has_started
            spare += [entry] if batch and batch[0].is_transfer else batch
            batch = []
        else:
            batch.append(entry)
    return spare


def _finish_passed(entries: Sequence[Entry], status: Status) -> None:
    """A group's collectives finish in order, as do its batches, but not lone sends and receives."""
    collectives = [each for each in entries if not each.is_transfer and each.name != _BATCH]
    done = max((each.number for each in collectives if each.is_finished), default=0)
    if not any(each.transfer_number or each.is_transfer for each in entries):
        done = max(done, status.completed)
    for each in collectives:
        each.is_finished |= each.number <= done
    # A dump of only the active entries has the parts of finished batches, without their ends.
    if any(
        each.name == _BATCH or each.record.get("op_id", 0) > each.number + each.transfer_number
        for each in entries
    ):
        for each in entries:
            if each.is_transfer and each.transfer_number <= status.completed <= status.enqueued:
                each.is_finished = True


def _count(value: int | str) -> int:
    if not -(2**63) <= (number := int(value)) < 2**64:
        raise OverflowError
    return number


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


@functools.lru_cache(maxsize=4096)
def _frame(function: str, file: str, line: int) -> Frame | None:
    """None for a frame of our own hooks."""
    if _OUR_FRAME.search(file):
        return None
    library = ""
    if installed := _INSTALLED.search(file):
        library = installed[1] or installed[2]
    elif _STANDARD_LIBRARY.search(file):
        library = PYTHON
    elif not file.endswith((".py", ">")):
        library = NATIVE
    function = _printable(function)
    return Frame(function, _printable(file), min(max(line, 0), 2**31 - 1), library, function)
