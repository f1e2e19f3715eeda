"""Finds the ranks that a job that stands still is waiting for."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trimtab_analysis.dumps.linking import progress_of
from trimtab_analysis.dumps.one_job import went_on
from trimtab_analysis.dumps.reading import read_dump
from trimtab_analysis.dumps.waits import Hang, find_culprits
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_collector.diagnosis.decisions.sightings import Scene, Sighting
from trimtab_core.errors import InvalidInputError
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import ThreadState

_MAX_DUMP_BYTES = 2**23
_BACKENDS = 2


@dataclass(frozen=True)
class Culprits:
    """At most one of the first four is filled."""

    still: Sequence[Sighting] = ()
    exited: Sequence[Rank] = ()
    silent: Sequence[Rank] = ()
    # Ranks that the others count on, and of which no process was ever seen.
    missing: Sequence[int] = ()
    # The other ranks that wait for a peer.
    waiting: Sequence[Sighting] = ()
    # What the Flight Recorders show.
    recorded: Hang | None = None

    @property
    def ranks(self) -> list[int]:
        seen = {each.rank for each in self.still} | {r.rank for r in [*self.exited, *self.silent]}
        return sorted(seen or self.missing)

    @property
    def are_awaited(self) -> bool:
        return bool(self.still and self.waiting)

    def has_unfinished(self, rank: int) -> bool:
        return bool(self.recorded and self.recorded.job.pending.get(rank))


def find_awaited(scene: Scene) -> Culprits:
    recorded = _judge_dumps(scene.still)
    # With NCCL the host runs ahead, and then waits for its device on some line of the user's.
    pending = {rank for rank, each in recorded.job.pending.items() if each} if recorded else set()
    stopped = [each for each in scene.still if each.state == ThreadState.STOPPED]
    moving = [each for each in scene.still if each.state != ThreadState.STOPPED]
    waiting = [each for each in moving if each.peer_wait or each.rank in pending]
    idle = [each for each in moving if not (each.peer_wait or each.rank in pending)]

    def among_still(culprits: Sequence[Sighting]) -> Culprits:
        blamed = {each.rank for each in culprits}
        others = [each for each in waiting if each.rank not in blamed]
        return Culprits(culprits, waiting=others, recorded=recorded)

    if stopped:
        return among_still(stopped)
    if scene.silent:
        return Culprits(silent=scene.silent, waiting=waiting)
    if failed := [each for each in scene.exited if each.state != RunState.SUCCEEDED]:
        return Culprits(exited=failed, waiting=waiting)
    named = [each for each in moving if recorded and each.rank in recorded.culprits]
    # Gloo records no receive, so a rank that waits in one only seems to wait for nobody.
    named = [each for each in named if each.rank in pending or not (each.peer_wait and idle)]
    is_everyone = len(named) == len(moving)
    if named and not is_everyone:
        return among_still(named)
    if idle:
        return among_still(_behind(idle) or (idle if waiting else _odd_ones(idle, _place) or idle))
    if scene.exited:
        return Culprits(exited=scene.exited, waiting=waiting)
    size = max(each.view.world_size for each in waiting)
    if missing := sorted(set(range(size)) - {each.rank for each in waiting}):
        return Culprits(missing=missing, waiting=waiting)
    odd = _odd_ones(waiting, _place) or _gone_ahead(waiting) or _behind(waiting)
    return among_still(odd or waiting)


def _judge_dumps(still: Sequence[Sighting]) -> Hang | None:
    """Judges one backend at a time, since each numbers its own groups."""
    for backend in range(_BACKENDS):
        given = {
            each.rank: each.stall.dumps[backend]
            for each in still
            if each.stall and len(each.stall.dumps) > backend and each.stall.dumps[backend]
        }
        with suppress(InvalidInputError, zlib.error):
            progress = progress_of([read_dump(r, _unpacked(data)) for r, data in given.items()])
            if given and not went_on(progress) and (hang := find_culprits(progress)):
                return hang
    return None


def _unpacked(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_DUMP_BYTES)


def _place(sighting: Sighting) -> Hashable:
    stack = sighting.stack
    return tuple((f.file, f.line) for f in [f for f in stack if not f.library] or stack)


def _odd_ones(still: Sequence[Sighting], key: Callable[[Sighting], Hashable]) -> list[Sighting]:
    """The few that differ from a majority."""
    sides: dict[Hashable, list[Sighting]] = defaultdict(list)
    for each in still:
        sides[key(each)].append(each)
    most = max(sides, key=lambda side: len(sides[side]))
    return (
        [each for each in still if key(each) != most] if 2 * len(sides[most]) > len(still) else []
    )


def _behind(still: Sequence[Sighting]) -> list[Sighting]:
    """Those that have begun the fewest collectives. A Flight Recorder knows better, if there is
    one, since a host may begin collectives that its device never reaches."""
    counts = [each.stall.collectives for each in still if each.stall and not any(each.stall.dumps)]
    if len(counts) < len(still) or len(set(counts)) == 1:
        return []
    fewest = min(counts)
    return [each for each, count in zip(still, counts, strict=True) if count == fewest]


def _gone_ahead(waiting: Sequence[Sighting]) -> list[Sighting]:
    """A rank that skips a collective gets a step ahead, or reaches a barrier that others do not."""
    steps = [each.stall.step if each.stall else 0 for each in waiting]
    if 0 < min(steps) < max(steps):
        return [each for each, step in zip(waiting, steps, strict=True) if step > min(steps)]
    return [
        each
        for each in waiting
        if any(frame.library and frame.function == "barrier" for frame in each.stack)
    ]
