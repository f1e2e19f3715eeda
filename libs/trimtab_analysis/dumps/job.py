"""The ranks' progress side by side, indexed for the questions that the judge asks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from trimtab_analysis.dumps.progress import RECEIVE, SEND, Group, Operation, Progress


@dataclass
class Members:
    """A process group, as all of its members see it."""

    ranks: Sequence[int]
    description: str
    views: dict[int, Group] = field(default_factory=dict)
    # By number and then by rank, the collectives that are unfinished.
    unfinished: dict[int, dict[int, Operation]] = field(default_factory=dict)

    def enqueued(self, rank: int) -> int:
        return self.views[rank].enqueued if rank in self.views else 0


class Job:
    def __init__(self, ranks: Iterable[Progress]) -> None:
        self.ranks = {each.rank: each for each in sorted(ranks, key=lambda each: each.rank)}
        self.pending = {rank: _pending(each) for rank, each in self.ranks.items()}
        self.groups: dict[str, Members] = {}
        for rank, progress in self.ranks.items():
            for name, view in progress.groups.items():
                group = self.groups.setdefault(name, Members(view.ranks, view.description))
                group.views[rank] = view
        self._transfers: Counter[tuple[str, str, int, int]] = Counter()
        for rank, operations in self.pending.items():
            for each in operations:
                if each.peer is not None:
                    self._transfers[each.group, each.name, rank, each.peer] += 1
                elif each.group in self.groups:
                    self.groups[each.group].unfinished.setdefault(each.number, {})[rank] = each
        everyone = {rank for group in self.groups.values() for rank in group.ranks}
        everyone |= {peer for *_, peer in self._transfers}
        self.missing = everyone - self.ranks.keys()

    def oldest(self) -> Iterator[tuple[Members, dict[int, Operation]]]:
        """Each group's oldest unfinished collective, by the ranks that are in it."""
        for group in self.groups.values():
            if group.unfinished:
                yield group, group.unfinished[min(group.unfinished)]

    def unanswered(self, rank: int) -> Iterator[tuple[Operation, int]]:
        """The rank's sends and receives whose other end is not enqueued, each with its peer."""
        seen: Counter[tuple[str, str, int]] = Counter()
        for each in self.pending[rank]:
            if each.peer is not None:
                seen[each.group, each.name, each.peer] += 1
                answers = self._transfers[each.group, _opposite(each), each.peer, rank]
                if seen[each.group, each.name, each.peer] > answers:
                    yield each, each.peer

    def answer_at_head(self, rank: int) -> Operation | None:
        """The other end of the rank's oldest operation, if that is the peer's oldest too."""
        own = self.pending[rank][0]
        if own.peer is None or not self.pending.get(own.peer):
            return None
        other = self.pending[own.peer][0]
        is_answer = (other.group, other.name, other.peer) == (own.group, _opposite(own), rank)
        return other if is_answer else None

    def is_at_head(self, holders: dict[int, Operation]) -> bool:
        """Whether nothing older is unfinished on any of the ranks that are in this collective."""
        return all(
            self.ranks[rank].pending is None
            or (self.pending[rank][0].group, self.pending[rank][0].number)
            == (own.group, own.number)
            for rank, own in holders.items()
        )


def _opposite(transfer: Operation) -> str:
    return RECEIVE if transfer.name == SEND else SEND


def _pending(progress: Progress) -> Sequence[Operation]:
    if progress.pending is not None:
        return progress.pending
    return [
        Operation(name, number)
        for name, group in progress.groups.items()
        if group.enqueued > group.completed
        for number in sorted({group.completed + 1, group.enqueued})
    ]
