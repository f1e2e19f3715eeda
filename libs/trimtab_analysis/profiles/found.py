"""What a cause's test of the profiles returns, and the helpers that build it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import Location
from trimtab_analysis.profiles.stretches import Cost, Stretch, share_in, slowdown_of_job
from trimtab_analysis.profiles.timeline import Timeline
from trimtab_core import phases
from trimtab_core.units import format_ranks, format_seconds
from trimtab_protos.trimtab.collector.v1 import Cure, Finding, Place

# Beside the rank that pays most, one that pays this part of it has the same fault.
_ALIKE = 0.6
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Found:
    """A finding from the profiles, with what is needed to rank and date it."""

    finding: Finding
    # Set if the slowdown is over.
    last_step: int | None = None
    # The part of its cost by which it is ranked. What nobody can mend comes after what they can.
    weight: float = 1.0
    # A step's time during the slowdown, and before it; the second is 0 if it was always there.
    step_seconds: float = 0.0
    usual_step_seconds: float = 0.0
    slows_everything: bool = False


@dataclass(frozen=True)
class Note:
    """Something that is worth telling the user, and is no fault."""

    sentence: str


@dataclass(frozen=True)
class Shared:
    """One cost, on every rank that has it."""

    worst: Cost
    location: Location
    ranks: list[int]
    # Such as " on rank 1", or nothing if it is all of them.
    on_ranks: str
    evidence: list[str]

    @property
    def since(self) -> str:
        return since(self.worst.timeline, self.worst.stretch)

    @property
    def share_of_time(self) -> str:
        """The end of a summary, such as "32% of the time on rank 1, since step 60"."""
        worst = self.worst
        counted = share_in(worst.step_seconds, worst.timeline.lengths, worst.stretch.inside)
        time = "time" if counted > _NEARLY_ALL else "steps' time"
        return f"{worst.share:.0%} of the {time}{self.on_ranks}{self.since}"

    def found(
        self,
        cause: str,
        location: Location,
        summary: str,
        advice: str,
        *,
        evidence: Sequence[str] = (),
        cures: Sequence[Cure] = (),
        weight: float = 1.0,
    ) -> Found:
        worst = self.worst
        evidence = [*self.evidence, *evidence]
        finding = Finding(cause, self.ranks, worst.slowdown, evidence, advice, summary)
        finding.cures = list(cures)
        found = found_in(worst.timeline, worst.stretch, finding, location, weight)
        if worst.is_a_pause:
            finding.slowdown = round(worst.slowdown, 3)
        step_seconds = worst.timeline.per_step(worst.step_seconds, worst.stretch.inside)
        return replace(found, step_seconds=step_seconds)


def shared(run: Run, cost: Callable[[Timeline, float], Cost | None]) -> Iterator[Shared]:
    """Yields the cost if any rank has it, and marks its rows as blamed.

    `cost` is given a rank and a factor for its threshold, which is lower for the worst one's peers.
    """
    worst = max(
        filter(None, (cost(each, 1) for each in run.ranks)), key=attrgetter("share"), default=None
    )
    if worst is None:
        return
    lesser = filter(None, (cost(each, _ALIKE) for each in run.ranks if each is not worst.timeline))
    costs = [worst, *(each for each in lesser if each.share >= _ALIKE * worst.share)]
    for each in costs:
        each.timeline.blamed |= each.rows
    ranks = sorted(each.timeline.rank for each in costs)
    is_everywhere = len(ranks) == len(run.ranks)
    on_ranks = "" if is_everywhere else f" on {format_ranks(ranks)}"
    timeline, stretch = worst.timeline, worst.stretch
    step = format_seconds(timeline.per_step(worst.step_seconds, stretch.inside))
    evidence = [
        f"That is {format_seconds(worst.seconds_per_step)} for each step of {step}, over "
        f"{timeline.steps @ stretch.inside:,.0f} steps."
    ]
    if stretch.outside.any():
        evidence.append(f"In the other steps it took {worst.usual_share:.0%}.")
    if not is_everywhere and run.sees_waits:
        evidence.append("The other ranks do not have this, and wait for it.")
    evidence += _spans(worst)
    location = run.locate(timeline, worst.rows, stretch.inside)
    yield Shared(worst, location, sorted(run.hosts) if is_everywhere else ranks, on_ranks, evidence)


def since(timeline: Timeline, stretch: Stretch) -> str:
    """The end of a summary, for what has not always been so."""
    first, last = timeline.first_steps[stretch.first], timeline.last_steps[stretch.last]
    if not stretch.lasts:
        return f", in steps {first:,} to {last:,}"
    return f", since step {first:,}" if stretch.before.any() else ""


def found_in(
    timeline: Timeline, stretch: Stretch, finding: Finding, location: Location, weight: float = 1.0
) -> Found:
    """Fills in where and when the finding holds, and turns the steps' slowdown into the job's."""
    finding.where = [Place(each.function, each.file, each.line) for each in location.frames]
    finding.library_call = location.library_call
    finding.slowdown = slowdown_of_job(timeline, stretch, finding.slowdown)
    if stretch.before.any():
        finding.first_step = timeline.first_steps[stretch.first]
    last_step = None if stretch.lasts else timeline.last_steps[stretch.last]
    if not stretch.lasts:
        weight *= share_in(timeline.lengths * stretch.inside, timeline.lengths, timeline.training)
    now, before = (
        timeline.per_step(timeline.stepping, each) for each in (stretch.inside, stretch.before)
    )
    return Found(finding, last_step, weight, now, before if before < now else 0.0)


def id_of(finding: Finding) -> str:
    """Hashes the cause and the function, but not the line or folder, which change between runs."""
    place = finding.where[0] if finding.where else Place()
    text = f"{finding.cause} {place.function} {place.file.rpartition('/')[2]}"
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _spans(cost: Cost) -> list[str]:
    timeline, seconds = cost.timeline, dict[str, float]()
    weights = (timeline.seconds @ cost.stretch.inside) * cost.rows
    for row, weight in zip(timeline.rows, weights.tolist(), strict=True):
        for name in (each for each in row.phases if each.startswith(phases.SPAN)):
            seconds[name] = seconds.get(name, 0) + weight
    return [
        f'It is within the span "{name.removeprefix(phases.SPAN)}".'
        for name, weight in seconds.items()
        if weight > weights.sum() / 2
    ]
