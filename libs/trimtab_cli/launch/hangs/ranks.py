"""Sorts a node's processes into ranks, each with the processes that work for it.

A probe gives its rank only after its first step. Until then the rank's environment and the
arguments on its stack tell it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.probe.placement import rank_from_variables
from trimtab_cli.launch.hangs import places
from trimtab_cli.launch.hangs.processes import Process
from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import MAX_RANK, find_number
from trimtab_protos.trimtab.collector.v1 import PeerWait

_TORCHRUN_FLAG = re.compile(r"--(nnodes|node.rank|nproc.per.node)[= ](\d{1,4})\b")


class Position(NamedTuple):
    rank: int
    # 0 if it is not known.
    world_size: int = 0
    has_stepped: bool = False


@dataclass
class Rank:
    process: Process
    # A torchrun that waits for other nodes stands for all the ranks that it would start.
    positions: Sequence[Position]
    helpers: list[Process] = field(default_factory=list)

    @property
    def has_stepped(self) -> bool:
        return any(each.has_stepped for each in self.positions)


def find_ranks(
    processes: Sequence[Process], joined: Mapping[int, Position]
) -> tuple[list[Rank], list[Process]]:
    """Returns the ranks and the programs that belong to none. Parents must precede children."""
    by_pid = {each.pid: each for each in processes}
    ranks: dict[int, Rank] = {}
    owners: dict[int, Rank] = {}
    strays: list[Process] = []
    parents_of_ranks: set[int] = set()
    for process in processes:
        owner, pid = owners.get(process.parent), process.pid
        position = joined.get(pid) or _position(process, owner)
        if process.is_python and places.starts_ranks(process.main.stack) and pid not in joined:
            is_meeting = places.peer_wait(process.main.stack) == PeerWait.RENDEZVOUS
            if is_meeting:
                owners[pid] = ranks[pid] = Rank(process, _planned_by_torchrun(process))
        elif process.is_python and (position or owner is None):
            owners[pid] = ranks[pid] = Rank(process, [position] if position else [])
        elif owner is not None:
            owners[pid] = owner
            owner.helpers.append(process)
        else:
            strays.append(process)
        if owner is not None and owners.get(pid) is not owner:
            parents_of_ranks.add(owner.process.pid)
    for pid in parents_of_ranks - joined.keys():
        # Lightning's first process starts the other ranks and is one itself. Most only wait.
        main = by_pid[pid].main
        if places.waits_for_processes(main.stack) or main.wait_channel == "do_wait":
            strays += ranks.pop(pid).helpers
    taken = {position.rank for rank in ranks.values() for position in rank.positions}
    for rank in list(ranks.values()):
        if not rank.positions and 0 in taken:
            strays += [ranks.pop(rank.process.pid).process, *rank.helpers]
        rank.positions = rank.positions or [Position(0)]
    return list(ranks.values()), strays


def _position(process: Process, owner: Rank | None) -> Position | None:
    """What a process has merely inherited from a rank does not make it one."""
    stack = process.main.stack
    frames = list(zip(stack.frames, stack.numbers, strict=True))
    for frame, numbers in reversed(frames):
        is_meeting = frame.function == "init_process_group" or "rendezvous" in frame.file
        if frame.library and is_meeting and "rank" in numbers:
            return Position(numbers["rank"], numbers.get("world_size", 0))
    given = _in_environment(process.environment)
    spawned = next((n.get("i") for f, n in frames if f.file.endswith("ing/spawn.py") and n), None)
    is_inherited = owner is not None and given == _in_environment(owner.process.environment)
    if given and not is_inherited and spawned is None:
        return given
    is_started_by_script = owner is not None and not owner.positions
    if spawned is not None or (is_started_by_script and not places.is_a_loader_worker(stack)):
        named = [n["rank"] for frame, n in frames if not frame.library and "rank" in n]
        if (rank := named[0] if named else spawned) is not None:
            return Position(rank)
    return None


def _in_environment(environment: Mapping[str, str]) -> Position | None:
    with suppress(InvalidInputError):
        rank, size = rank_from_variables(environment)
        if rank is None and not find_number(environment, "NODE_RANK"):
            rank = find_number(environment, "LOCAL_RANK")
        if rank is not None and max(rank, size or 0) <= MAX_RANK:
            return Position(rank, size or 0)
    return None


def _planned_by_torchrun(process: Process) -> list[Position]:
    """An elastic job numbers its nodes only once they have met, so its size is left unknown."""
    found = _TORCHRUN_FLAG.findall(" ".join(process.command))
    flags = {name.replace("_", "-"): int(value) for name, value in reversed(found)}
    each = min(flags.get("nproc-per-node", 1), 64)
    first = flags.get("node-rank", 0) * each
    size = flags.get("nnodes", 0) * each if "node-rank" in flags else 0
    return [Position(rank, size) for rank in range(first, first + each)]
