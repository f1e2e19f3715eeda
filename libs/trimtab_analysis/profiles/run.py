"""The profiles of one run, and the choice of which to read in a large job."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Floats, Mask
from trimtab_analysis.profiles.stacks import Function, Location, function_of, locate
from trimtab_analysis.profiles.timeline import PASSES, Part, Stack, Timeline
from trimtab_core import phases
from trimtab_core.frames import NATIVE
from trimtab_protos.native import collector as native

MOST_RANKS = 32
_LATEST_SLICES = 12
# A rank that has trained for less than this is not judged.
_TELLING_SECONDS = 1.0
_TELLING_STEPS = 3


class Run:
    def __init__(
        self, profiles: Sequence[native.Profile], hosts: Mapping[int, str] | None = None
    ) -> None:
        """`hosts` has every rank of the last attempt, where `profiles` holds only some."""
        attempts: dict[int, dict[int, native.Profile]] = {}
        # Where a shell script runs several programs, the one that stepped longest is the job.
        for profile in sorted((each for each in profiles if each.slices), key=_stepping_ns):
            attempts.setdefault(profile.attempt, {})[profile.rank] = profile
        *earlier, last = [attempts[number] for number in sorted(attempts)] or [{}]
        chosen = choose_ranks({rank: busy_share(profile) for rank, profile in last.items()})
        self.everyone = [Timeline(last[rank]) for rank in chosen]
        # The timelines of the ranks that made enough steps to be judged.
        self.ranks = [each for each in self.everyone if _is_telling(each)]
        self.earlier_attempts = [Timeline(ranks[min(ranks)]) for ranks in earlier]
        self.hosts = dict(hosts or {rank: profile.host for rank, profile in last.items()})

    @cached_property
    def on_gpu(self) -> bool:
        return any(each.last(signals.USES_GPU) for each in self.everyone)

    @cached_property
    def sees_waits(self) -> bool:
        """Whether the ranks' waits for each other can be told from their work."""
        return any(each.of(Part.COMMUNICATION).any() for each in self.ranks)

    @property
    def can_compare_ranks(self) -> bool:
        """On a GPU the host's times say nothing of a rank's pace."""
        return not self.on_gpu and self.sees_waits and len(self.ranks) > 1

    @cached_property
    def loop(self) -> frozenset[Function]:
        """The training loop's functions: those that call a pass, or are in nearly every sample.

        A fault may also fill nearly every sample, but it is not on the stack during the passes.
        """
        callers: set[Function] = set()
        in_passes: set[Function] = set()
        ever_present: set[Function] = set()
        for timeline in self.ranks:
            weights = timeline.seconds @ timeline.training
            shares: dict[Function, float] = {}
            for row, weight in zip(timeline.rows, weights.tolist(), strict=True):
                functions = [function_of(each) for each in row.stack if each.library != NATIVE]
                if phases.BACKWARD in row.phases or phases.OPTIMIZER in row.phases:
                    callers.update(functions[: _depth_of_pass(row.stack, ("torch",))])
                elif phases.FORWARD in row.phases and row.part in PASSES:
                    callers.update(functions[: _depth_of_pass(row.stack, ())])
                in_passes.update(functions if row.part in PASSES else ())
                for function in set(functions) if row.part is not Part.WORKER else ():
                    shares[function] = shares.get(function, 0) + weight
            sampled = sum(w for r, w in zip(timeline.rows, weights, strict=True) if r.stack)
            ever_present.update(each for each, share in shares.items() if share > 0.9 * sampled)
        return frozenset(callers | (ever_present & (in_passes or ever_present)))

    def locate(self, timeline: Timeline, rows: Mask, slices: Floats) -> Location:
        weights = timeline.seconds @ slices
        return locate(
            ((timeline.rows[n].stack, weights[n]) for n in np.flatnonzero(rows)), self.loop
        )


def busy_share(profile: native.Profile) -> float:
    """The share of its latest time in which a rank did not wait for its peers."""
    total = waiting = 0.0
    for each in profile.slices[1:][-_LATEST_SLICES:]:
        for phase, seconds in zip(each.phase, each.phase_seconds, strict=True):
            total += seconds
            waiting += seconds * (phases.COMMUNICATION in profile.phases[phase])
    return 1 - waiting / total if total else 0.0


def choose_ranks(busy_shares: Mapping[int, float]) -> list[int]:
    """Rank 0, which often does more, those that the others wait for, and a spread of the rest."""
    ranks = sorted(busy_shares, key=lambda rank: (rank != 0, -busy_shares[rank], rank))
    if len(ranks) > MOST_RANKS:
        busiest, rest = ranks[: MOST_RANKS // 3], ranks[MOST_RANKS // 3 :]
        spread = np.linspace(0, len(rest) - 1, MOST_RANKS - len(busiest)).astype(int)
        ranks = [*busiest, *(rest[index] for index in spread)]
    return sorted(ranks)


def _depth_of_pass(stack: Stack, entered_by: Sequence[str]) -> int:
    """How many of the frames lie outside a pass, where the stack shows that."""
    starts = (
        depth
        for depth, frame in enumerate(stack)
        if frame.function == "forward"
        or (frame.library in entered_by and frame.function in ("backward", "step", "wrapper"))
    )
    return next(starts, 0)


def _stepping_ns(profile: native.Profile) -> int:
    return sum(each.end_ns - each.start_ns for each in profile.slices[1:] if each.steps)


def _is_telling(timeline: Timeline) -> bool:
    seconds, steps = timeline.lengths @ timeline.training, timeline.steps @ timeline.training
    return bool(seconds >= _TELLING_SECONDS and steps >= _TELLING_STEPS)
