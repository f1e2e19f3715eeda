"""Follows who waits for whom, to the ranks that wait for nobody.

The host runs ahead of the device, so a victim may have enqueued more or fewer collectives than a
culprit, and numbers of different groups cannot be compared. What sets a culprit apart is that
nothing unfinished explains why it stands still.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from trimtab_analysis.dumps.collectives import needs_everyone, signature
from trimtab_analysis.dumps.job import Job, Members
from trimtab_analysis.dumps.progress import Operation, Progress


class Fault(Enum):
    """The most telling first."""

    # They have enqueued something other than their peers have.
    MISMATCH = auto()
    # They have not enqueued what others wait in, and are held up by no other rank.
    ABSENT = auto()
    # They do not report as completed what their peers have completed.
    STOPPED = auto()
    # They have enqueued it, but their devices have not begun it, as their peers' have.
    NOT_STARTED = auto()
    # Everyone else has arrived, and nothing is known of them.
    UNHEARD = auto()
    # They wait for each other, in different operations.
    DEADLOCK = auto()
    # Everyone has arrived, and still it does not finish.
    INSIDE = auto()


@dataclass(frozen=True)
class Blame:
    fault: Fault
    # Those that the fault is said of.
    ranks: tuple[int, ...]
    # The operation that shows it, and the other ranks that do.
    operation: Operation
    peers: tuple[int, ...]


@dataclass(frozen=True)
class Hang:
    # Empty where the evidence singles out no rank.
    culprits: tuple[int, ...]
    # At least one, the most telling first.
    blames: tuple[Blame, ...]
    job: Job


def find_culprits(ranks: Iterable[Progress]) -> Hang | None:
    """None if no rank has anything unfinished. The caller knows whether the job stands still.

    A member of a group that is not among `ranks` is taken to be unheard from.
    """
    job = Job(ranks)
    blames = (
        [*_mismatched(job), *_stopped(job), *_absent(job), *_not_started(job)]
        or _unheard(job)
        or [*_inside(job)]
        or [*_left_behind(job)]
        or [*_deadlocked(job)]
    )
    if not blames:
        return None
    # With half of the job unheard from, the wait may pass through those ranks to any other.
    is_mostly_heard = len(job.missing) < max(2, len(job.ranks))
    culprits = {
        rank
        for blame in blames
        if blame.fault is not Fault.INSIDE and (blame.fault is not Fault.UNHEARD or is_mostly_heard)
        for rank in blame.ranks
    }
    return Hang(tuple(sorted(culprits)), _most_telling(blames, job), job)


def _most_telling(blames: list[Blame], job: Job) -> tuple[Blame, ...]:
    """A culprit holds up many groups. Keeps for each the one that its peers reached first."""

    def order(blame: Blame) -> tuple[int, bool, int, int]:
        heads = [job.pending[peer][0] for peer in blame.peers if job.pending.get(peer)]
        is_first = all(head.group == blame.operation.group for head in heads)
        return blame.fault.value, not is_first, -len(blame.ranks), len(blame.peers)

    kept: list[Blame] = []
    told: set[int] = set()
    for blame in sorted(blames, key=order):
        if not told.issuperset(blame.ranks):
            kept.append(blame)
            told.update(blame.ranks)
    return tuple(kept)


def _mismatched(job: Job) -> Iterator[Blame]:
    for _, holders in job.oldest():
        sides: dict[Hashable, list[int]] = defaultdict(list)
        for rank, operation in holders.items():
            if operation.name:
                sides[signature(operation)].append(rank)
        if len(sides) > 1:
            most, *others = sorted(sides.values(), key=len, reverse=True)
            odd = [rank for side in others for rank in side]
            # Without a majority, nothing says which side is right.
            ranks = odd if len(most) > len(others[0]) else [*most, *odd]
            yield Blame(Fault.MISMATCH, tuple(sorted(ranks)), holders[odd[0]], tuple(most))


def _stopped(job: Job) -> Iterator[Blame]:
    """After a GPU error, a rank's events can no longer be read, so its count stays behind."""
    for group in job.groups.values():
        done = max(view.completed for view in group.views.values())
        overdue: dict[int, list[Operation]] = defaultdict(list)
        for number in sorted(group.unfinished):
            for rank, operation in group.unfinished[number].items():
                if number <= done and needs_everyone(operation):
                    overdue[rank].append(operation)
        ahead = tuple(rank for rank, view in group.views.items() if view.completed == done)
        # A member that dies within a collective may leave it finished on only some of the others.
        is_cut_short = len(overdue) > len(ahead) or not job.missing.isdisjoint(group.ranks)
        ranks = [
            rank for rank, late in overdue.items() if late[0].number < done or not is_cut_short
        ]
        if ranks:
            yield Blame(Fault.STOPPED, tuple(sorted(ranks)), overdue[min(ranks)][0], ahead)


def _awaited(job: Job, group: Members) -> Iterator[tuple[list[int], dict[int, Operation]]]:
    """The members that have yet to enqueue an unfinished collective, and the ranks in it."""
    numbers = sorted(group.unfinished)
    absent: dict[int, list[int]] = defaultdict(list)
    for rank in group.ranks if numbers else ():
        if rank in job.ranks and group.enqueued(rank) < numbers[-1]:
            absent[numbers[bisect.bisect(numbers, group.enqueued(rank))]].append(rank)
    for number, ranks in absent.items():
        yield sorted(ranks), group.unfinished[number]


def _absent(job: Job) -> Iterator[Blame]:
    for group in job.groups.values():
        for ranks, holders in _awaited(job, group):
            if idle := tuple(rank for rank in ranks if not job.pending[rank]):
                yield _blame(Fault.ABSENT, idle, holders)
    for rank in job.ranks:
        for operation, peer in job.unanswered(rank):
            if peer in job.ranks and not job.pending[peer]:
                yield Blame(Fault.ABSENT, (peer,), operation, (rank,))


def _not_started(job: Job) -> Iterator[Blame]:
    for _, holders in job.oldest():
        started = {rank: each for rank, each in holders.items() if each.has_started}
        late = [r for r, own in holders.items() if r not in started and job.is_at_head({r: own})]
        if started and late:
            yield _blame(Fault.NOT_STARTED, late, started)


def _unheard(job: Job) -> list[Blame]:
    """A send or receive counts only where no collective does, as a whole stage may be behind it."""
    in_collectives = [
        (job.is_at_head(holders), _blame(Fault.UNHEARD, unheard, holders))
        for group, holders in job.oldest()
        if (unheard := job.missing.intersection(group.ranks))
        and len(holders) + len(unheard) == len(group.ranks)
    ]
    in_transfers = [
        Blame(Fault.UNHEARD, (pending[0].peer,), pending[0], (rank,))
        for rank, pending in job.pending.items()
        if pending and pending[0].peer is not None and pending[0].peer in job.missing
    ]
    behind_other_work = [] if any(_inside(job)) else [blame for _, blame in in_collectives]
    return (
        [blame for at_head, blame in in_collectives if at_head] or in_transfers or behind_other_work
    )


def _inside(job: Job) -> Iterator[Blame]:
    for group, holders in job.oldest():
        arrived = sum(group.enqueued(rank) >= min(group.unfinished) for rank in group.views)
        if arrived == len(group.ranks) and job.is_at_head(holders):
            yield _blame(Fault.INSIDE, holders, holders)
    for rank, pending in job.pending.items():
        if pending and job.answer_at_head(rank) and (peer := pending[0].peer) is not None:
            yield Blame(Fault.INSIDE, (min(rank, peer), max(rank, peer)), pending[0], (rank,))


def _left_behind(job: Job) -> Iterator[Blame]:
    """What a rank has unfinished does not excuse it, if a peer went on with as much unfinished.

    A pipeline's stage that has posted its next receive, and then stopped, looks like this.
    """

    def kinds(operations: Iterable[Operation]) -> Counter[tuple[str, str]]:
        return Counter((job.groups[each.group].description, each.name) for each in operations)

    for group in job.groups.values():
        for ranks, holders in _awaited(job, group):
            peer, operation = next(iter(holders.items()))
            passed = kinds(job.pending[peer][: job.pending[peer].index(operation)])
            if behind := [rank for rank in ranks if kinds(job.pending[rank]) <= passed]:
                yield _blame(Fault.ABSENT, behind, holders)


def _deadlocked(job: Job) -> Iterator[Blame]:
    """Finds the circle of waits, and blames the ranks in it that are not where most ranks are."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    place_of: dict[int, Hashable] = {}
    for rank, pending in job.pending.items():
        if pending:
            head = pending[0]
            place_of[rank] = (head.group, head.number) if head.peer is None else rank
            places[place_of[rank]].append(rank)
    path: dict[Hashable, int] = {}
    place = next(iter(places), None)
    while place is not None and place not in path:
        path[place] = len(path)
        head = job.pending[places[place][0]][0]
        needed = job.groups[head.group].ranks if head.peer is None else [head.peer]
        place = next((place_of[r] for r in needed if place_of.get(r, place) != place), None)
    if not path:
        return
    circle = [places[each] for each in path][-1 if place is None else path[place] :]
    most = max(map(len, circle))
    for ranks in [each for each in circle if len(each) < most] or circle:
        others = tuple(next((each for each in circle[:2] if each is not ranks), ()))
        fault = Fault.DEADLOCK if others else Fault.INSIDE
        yield Blame(fault, tuple(ranks), job.pending[ranks[0]][0], others)


def _blame(fault: Fault, ranks: Iterable[int], holders: dict[int, Operation]) -> Blame:
    return Blame(fault, tuple(sorted(ranks)), next(iter(holders.values())), tuple(holders))
