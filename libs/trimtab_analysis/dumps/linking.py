"""Lays one job's dumps side by side, and works out each rank's progress in each group."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from trimtab_analysis.dumps.collectives import needs_everyone, signature
from trimtab_analysis.dumps.entries import Entry, Status
from trimtab_analysis.dumps.progress import Group, Operation, Progress
from trimtab_analysis.dumps.reading import KEPT_FINISHED, Dump

_DEFAULT_GROUP = "0"


@dataclass
class SharedGroup:
    name: str
    description: str
    ranks: Sequence[int]
    # By rank, for the members that have any.
    entries: dict[int, list[Entry]] = field(default_factory=dict)

    def operation(self, rank: int, entry: Entry) -> Operation:
        peer = None
        if entry.is_transfer:
            # A transfer whose other end is not named waits for nobody that can be blamed.
            is_named = entry.peer is not None and entry.peer < len(self.ranks)
            peer = self.ranks[entry.peer or 0] if is_named else rank
        number = 0 if entry.is_transfer else entry.number
        details = (entry.shapes, entry.dtypes, entry.has_started, entry.stack)
        return Operation(self.name, number, entry.name, peer, *details)


def shared_groups(dumps: Sequence[Dump]) -> list[SharedGroup]:
    """The groups that any entry is in. Those split from one parent may have one name."""
    listed = {id(c.ranks): c.ranks for dump in dumps for c in dump.configs.values()}
    known = [*(dump.rank for dump in dumps), *(max(each) for each in listed.values() if each)]
    groups: dict[tuple[str, int | None], SharedGroup] = {}
    for dump in dumps:
        for entry in dump.entries:
            config = dump.configs.get(entry.group)
            ranks = config.ranks if config else ()
            key = (entry.group, ranks[0] if ranks else None)
            if key not in groups:
                groups[key] = SharedGroup(entry.group, entry.description, ranks)
            groups[key].entries.setdefault(dump.rank, []).append(entry)
    names: set[str] = set()
    everyone = range(max(known, default=-1) + 1)
    unheard = set(everyone) - {dump.rank for dump in dumps}
    if len(unheard) > len(dumps):
        unheard = set()
    for group in groups.values():
        # Where no dump lists the members, the few ranks that left none may be among them.
        if not group.ranks:
            is_everyone = group.name == _DEFAULT_GROUP
            group.ranks = everyone if is_everyone else sorted({*group.entries, *unheard})
        if group.name in names:
            group.name += f" of rank {group.ranks[0]}"
        names.add(group.name)
    return list(groups.values())


def progress_of(dumps: Sequence[Dump]) -> list[Progress]:
    """`dumps` are of one job, with one for each rank at most."""
    by_rank = {dump.rank: dump for dump in dumps}
    linked = {dump.rank: {entry.group_id for entry in dump.entries} for dump in dumps}
    views: dict[int, dict[str, Group]] = defaultdict(dict)
    operations: dict[int, Operation] = {}
    unfinished: set[int] = set()
    for group in shared_groups(dumps):
        counts = _counts(group, by_rank, linked)
        failed_from = _first_failure(group, counts)
        for rank, (enqueued, completed) in counts.items():
            done = min(completed, failed_from - 1) if failed_from else completed
            met = 0
            for entry in group.entries.get(rank, ()):
                operations[id(entry)] = group.operation(rank, entry)
                if not entry.is_finished or 0 < failed_from <= entry.number:
                    unfinished.add(id(entry))
                elif entry.number <= done and needs_everyone(operations[id(entry)]):
                    met = entry.number
            views[rank][group.name] = Group(group.ranks, enqueued, done, group.description, met)
    return [
        Progress(
            dump.rank,
            views[dump.rank],
            [operations[id(entry)] for entry in dump.entries if id(entry) in unfinished],
            operations[id(dump.entries[-1])] if dump.entries else None,
        )
        for dump in dumps
    ]


def _counts(
    group: SharedGroup, dumps: dict[int, Dump], linked: dict[int, set[int]]
) -> dict[int, Status]:
    """By rank, how many collectives each member has enqueued and is known to have completed."""
    # A status counts collectives only in a group that has had no send or receive.
    is_plain = not any(
        each.is_transfer or each.transfer_number or each.hides_failure
        for entries in group.entries.values()
        for each in entries
    )
    counts: dict[int, Status] = {}
    reported: list[int] = []
    for rank, entries in group.entries.items():
        enqueued = max(each.number for each in entries)
        waiting = [each.number for each in entries if not each.is_finished and not each.is_transfer]
        completed = min(waiting, default=enqueued + 1) - 1
        status = dumps[rank].statuses.get(entries[0].group_id) if is_plain else None
        # Unfinished operations may have left the ring buffer, so a gap proves no completion.
        if status and waiting and not any(each.is_finished for each in entries):
            completed = min(completed, status.completed)
        counts[rank] = Status(enqueued, completed)
        reported += [enqueued, completed]
    # A member with no entry in the group has a status for it, under a number that must be guessed.
    witness, (entry, *_) = next(iter(group.entries.items()))
    possible = range(min(reported), max(reported) + 1)
    for rank in group.ranks if is_plain else ():
        if rank in dumps and rank not in counts:
            dump = dumps[rank]
            free = {n: each for n, each in dump.statuses.items() if n not in linked[rank]}
            fitting = [n for n, each in free.items() if each.enqueued in possible]
            if entry.group_id in free and _is_laid_out_alike(dump, dumps[witness]):
                fitting = [entry.group_id]
            if fitting:
                counts[rank] = free[min(fitting, key=lambda n: abs(n - entry.group_id))]
    return counts


def _is_laid_out_alike(one: Dump, other: Dump) -> bool:
    """Ranks in the same kinds of group give them the same numbers."""
    kinds = [sorted(each.description for each in dump.configs.values()) for dump in (one, other)]
    return one.statuses.keys() == other.statuses.keys() and kinds[0] == kinds[1]


def _first_failure(group: SharedGroup, counts: dict[int, Status]) -> int:
    """The first collective that Gloo has retired and that cannot have succeeded, or 0.

    It cannot have if a member never enqueued it, or if it is the last and the members disagree.
    """
    rank, entries = max(group.entries.items(), key=lambda each: counts[each[0]].enqueued)
    if not entries[0].hides_failure:
        return 0
    least = min(each.enqueued for each in counts.values())
    if counts[rank].enqueued - least >= KEPT_FINISHED:
        return 0  # A job does not go on so far after a failure.
    at_least = [
        (member, own[at])
        for member, own in group.entries.items()
        if (at := bisect.bisect_left(own, least, key=lambda each: each.number)) < len(own)
    ]
    last_shared = [group.operation(*each) for each in at_least if each[1].number == least]
    if len({signature(each) for each in last_shared}) > 1:
        return least
    beyond = [group.operation(rank, each) for each in entries if each.number > least]
    return (
        beyond[0].number if beyond and (len(beyond) == 1 or any(map(needs_everyone, beyond))) else 0
    )
