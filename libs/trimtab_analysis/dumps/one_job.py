"""Checks that dumps are of one job at one moment, without which comparing them blames anyone."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

from trimtab_analysis.dumps.collectives import signature
from trimtab_analysis.dumps.linking import SharedGroup, shared_groups
from trimtab_analysis.dumps.progress import Progress
from trimtab_analysis.dumps.reading import Dump
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_seconds

# What the hosts' clocks may differ by.
_CLOCK_SECONDS = 120.0
# PyTorch's longest default, which stands in where a dump gives no timeout.
_USUAL_TIMEOUT_SECONDS = 1800.0
_LEAST_COMPARED = 4
# The root of a small broadcast finishes it before the others have come, and may make several.
_MOST_BROADCASTS = 16


def refuse_other_jobs(dumps: Sequence[Dump]) -> None:
    for one, other in itertools.pairwise(dumps):
        if one.version.split()[:1] != other.version.split()[:1]:
            _refuse(one.rank, other.rank, "different versions of PyTorch wrote them")
    _compare_members(dumps)
    for group in shared_groups(dumps):
        _compare_histories(group)
    _compare_times(dumps)


def went_on(ranks: Sequence[Progress]) -> tuple[int, int] | None:
    """Two ranks, of which the first completed what the second had not enqueued when it was dumped.

    So the job was running in between, or the second's dump is left from an earlier run.
    """
    least: dict[str, tuple[int, int]] = {}
    for progress in ranks:
        for name, group in progress.groups.items():
            own = (group.enqueued, progress.rank)
            least[name] = min(least.get(name, own), own)
    for progress in ranks:
        for name, group in progress.groups.items():
            enqueued, rank = least[name]
            if max(group.met, group.completed - _MOST_BROADCASTS) > enqueued:
                return progress.rank, rank
    return None


def _compare_members(dumps: Sequence[Dump]) -> None:
    """Groups of one name are the same group, or else have no member in common."""
    versions: dict[str, dict[int, tuple[int, tuple[int, ...]]]] = defaultdict(dict)
    for dump in dumps:
        for name, (_, ranks) in dump.configs.items():
            versions[name].setdefault(id(ranks), (dump.rank, ranks))
    for name, listed in versions.items():
        told_by: dict[int, int] = {}
        for ranks, teller in {ranks: rank for rank, ranks in listed.values()}.items():
            for member in ranks:
                if told_by.setdefault(member, teller) != teller:
                    _refuse(told_by[member], teller, f"their group {name!r} has other members")


def _compare_histories(group: SharedGroup) -> None:
    """Members have finished the same collectives."""
    histories = [
        (
            rank,
            {
                each.number: signature(group.operation(rank, each))
                for each in entries
                if each.is_finished and not each.is_transfer
            },
        )
        for rank, entries in group.entries.items()
    ]
    for (rank, own), (peer, other) in itertools.pairwise(histories):
        shared = own.keys() & other.keys()
        if len(shared) >= _LEAST_COMPARED and all(own[n] != other[n] for n in shared):
            _refuse(rank, peer, f"they ran different collectives in group {group.name!r}")


def _compare_times(dumps: Sequence[Dump]) -> None:
    """No rank goes on enqueuing for much longer than it takes its peers to time out."""
    newest = sorted(
        (dump.entries[-1].created_seconds, dump.rank)
        for dump in dumps
        if dump.entries and dump.entries[-1].created_seconds
    )
    timeout = max((each.timeout_seconds for dump in dumps for each in dump.entries), default=0)
    for (earlier, rank), (later, peer) in itertools.pairwise(newest):
        if later - earlier > (timeout or _USUAL_TIMEOUT_SECONDS) + _CLOCK_SECONDS:
            _refuse(
                rank, peer, f"their last operations are {format_seconds(later - earlier)} apart"
            )


def _refuse(rank: int, other: int, reason: str) -> NoReturn:
    raise InvalidInputError(
        f"the dumps of ranks {min(rank, other)} and {max(rank, other)} are of different jobs or "
        f"runs: {reason}; give the dumps of one hang"
    )
