"""Reads one rank's Flight Recorder dump, and keeps only what a hang can be judged by."""

import functools
import json
import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trimtab_analysis.dumps.entries import Entry, Status, read_entry, settle
from trimtab_analysis.dumps.locating import is_pickle
from trimtab_analysis.dumps.pickles import load_plain
from trimtab_analysis.opening import MALFORMED
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_bytes

MOST_BYTES = 64 * 2**20
MOST_RANKS = 2**20
# The default buffer of 2,000 entries takes about 300,000 values.
_MOST_VALUES = 6_000_000
_MOST_ENTRIES = 100_000
_MOST_GROUPS = 4096
# Of each group's finished operations, enough to cover the buckets of one backward pass.
KEPT_FINISHED = 64


class Config(NamedTuple):
    description: str
    # Empty for the default group in some versions, where it means every rank.
    ranks: tuple[int, ...]


@dataclass
class Dump:
    rank: int
    # The versions of the format and of the communication library.
    version: str = ""
    # By the group's name. Gloo names none.
    configs: dict[str, Config] = field(default_factory=dict)
    # By the group's number on this rank. Only an entry links that to the group's name.
    statuses: dict[int, Status] = field(default_factory=dict)
    # Oldest first: all that are unfinished, and each group's last finished ones.
    entries: list[Entry] = field(default_factory=list)


def read_dump(rank: int, data: bytes) -> Dump:
    """`data` is JSON or a pickle. The caller adds the file's name to an error's message."""
    if len(data) > MOST_BYTES:
        raise InvalidInputError(f"over {format_bytes(MOST_BYTES)}; lower TORCH_FR_BUFFER_SIZE")
    try:
        return _dump(rank, _parsed(data))
    except InvalidInputError:
        raise
    except (*MALFORMED, struct.error):
        raise InvalidInputError(
            "is cut short, damaged or no Flight Recorder dump; fetch it again, or leave it out"
        ) from None


def _parsed(data: bytes) -> Any:
    if is_pickle(data):
        return load_plain(data, _MOST_VALUES)
    if sum(map(data.count, b",:[{")) > _MOST_VALUES:
        raise InvalidInputError(f"over {_MOST_VALUES:,} values; lower TORCH_FR_BUFFER_SIZE")
    return json.loads(data)


def _dump(rank: int, whole: dict[str, Any]) -> Dump:
    if not whole.keys() & {"entries", "pg_config", "pg_status"}:
        raise ValueError("no field of a dump")
    configs, statuses = whole.get("pg_config") or {}, whole.get("pg_status") or {}
    records = whole.get("entries") or []
    if any(isinstance(each, list) for each in configs.values()):
        raise InvalidInputError(
            "is in the format of PyTorch 2.3, whose groups have no names to match across ranks; "
            "dumps are read from PyTorch 2.4 on"
        )
    for name, size, most in (
        ("pg_config", len(configs), _MOST_GROUPS),
        ("pg_status", len(statuses), _MOST_GROUPS),
        ("entries", len(records), _MOST_ENTRIES),
    ):
        if size > most:
            raise InvalidInputError(f"{name}: has {size:,} items, and at most {most:,} are read")
    if sum(len(each["ranks"]) for each in configs.values()) > MOST_BYTES // 4:
        raise InvalidInputError("pg_config: lists too many ranks; give the dump as it was written")
    library = whole.get("comm_lib_version", whole.get("nccl_version"))
    dump = Dump(rank, " ".join(_text(each) for each in (whole.get("version"), library)).strip())
    for name, config in configs.items():
        if name:
            dump.configs[name[:100]] = Config(_text(config.get("desc")), _ranks(config["ranks"]))
    for number, status in statuses.items():
        counts = (status["last_enqueued_collective"], status["last_completed_collective"])
        dump.statuses[int(number)] = Status(*(max(0, int(each)) for each in counts))
    dump.entries = _worth_keeping(settle([read_entry(each) for each in records], dump.statuses))
    return dump


def _text(value: object) -> str:
    return value[:100] if isinstance(value, str) else ""


def _ranks(listed: str | list[int]) -> tuple[int, ...]:
    return _ranks_in(listed if isinstance(listed, str) else str([int(each) for each in listed]))


@functools.lru_cache(maxsize=256)
def _ranks_in(text: str) -> tuple[int, ...]:
    """Cached, so that the ranks of a large job share one copy of each group's members."""
    ranks = tuple(int(each[0]) for each in re.finditer(r"-?\d+", text))
    if len(set(ranks)) < len(ranks) or not all(0 <= rank < MOST_RANKS for rank in ranks):
        raise InvalidInputError(f"pg_config: ranks must differ, and be from 0 to {MOST_RANKS:,}")
    return ranks


def _worth_keeping(entries: Sequence[Entry]) -> list[Entry]:
    finished: dict[tuple[str, bool], int] = defaultdict(int)
    kept = []
    for entry in reversed(entries):
        key = (entry.group, entry.is_transfer)
        finished[key] += entry.is_finished
        if not entry.is_finished or finished[key] <= KEPT_FINISHED:
            kept.append(entry.detailed())
    return kept[::-1]
