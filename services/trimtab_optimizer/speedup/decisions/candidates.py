"""What is worth a trial next: what like jobs have taught, the cures, and then whatever applies."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from trimtab_core.states import CauseName
from trimtab_optimizer.speedup.decisions.runs import Changes
from trimtab_protos.trimtab.optimizer.v1 import Lesson, Observations, SettingSeen

THREADS, WORKERS = "threads", "num_workers"
# Without a finding these seldom help and hardly ever hurt, so one trial has them all.
_MINOR = (
    "allocator",
    "bucket_cap_mb",
    "gc_freeze",
    "gc_threshold",
    "pin_memory",
    "prefetch_factor",
)


class Candidate(NamedTuple):
    """Changes to make on top of the best so far."""

    changes: Changes
    # Whether there is evidence for it, so that one poor run does not end its chances.
    is_likely: bool = False


def taught(job: str, lessons: Sequence[Lesson], seen: Observations) -> Lesson | None:
    """The lesson of the most similar job, with only those of its changes that apply to this one."""
    causes = set(causes_in(seen))
    usable = {each.name: each.value for each in seen.settings if not each.refusal}

    def likeness(lesson: Lesson) -> tuple[bool, float]:
        either = causes | {*lesson.causes}
        return lesson.job == job, len(causes & {*lesson.causes}) / len(either) if either else 1

    for lesson in sorted(lessons, key=likeness, reverse=True):
        changes = {name: to for name, to in lesson.changes.items() if usable.get(name, to) != to}
        if changes and any(likeness(lesson)):
            return Lesson(lesson.experiment, lesson.job, lesson.causes, changes)
    return None


def causes_in(seen: Observations) -> list[str]:
    """A shared machine is often crowded, which says nothing of what a job is like."""
    causes = dict.fromkeys(each.cause for each in seen.findings)
    return [cause for cause in causes if cause != CauseName.HOST_CONTENTION]


def candidates(
    seen: Observations, best: Changes, tried: Collection[Changes], ruled_out: Collection[str]
) -> Iterator[Candidate]:
    """The most promising first. `seen` is from a run of `best`, and `tried` are earlier answers."""
    settings = [s for s in seen.settings if s.candidates and s.name not in ruled_out]
    by_name = {each.name: each for each in settings}

    def is_new(candidate: Candidate) -> bool:
        return candidate.changes not in tried and not candidate.changes.items() <= best.items()

    def in_order() -> Iterator[Candidate]:
        called_for = sorted((s for s in settings if _cost(s, seen)), key=lambda s: -_cost(s, seen))
        for setting in called_for:
            for value in _values(setting, best):
                is_first = value == setting.candidates[0]
                yield Candidate({setting.name: value}, is_first or setting.name in best)
        rest = [each for each in settings if each not in called_for and each.name not in best]
        for setting in (each for each in rest if each.name not in _MINOR):
            # The best count of threads may be any, and one who asks for a setting wants it tried.
            is_thorough = setting.name == THREADS or setting.risk
            for value in setting.candidates if is_thorough else setting.candidates[:1]:
                yield Candidate({setting.name: value})
        if THREADS in by_name and WORKERS in {each.name for each in called_for} - {*best}:
            # Workers may find no core free until the model's threads leave them one.
            fewest = min(by_name[THREADS].candidates, key=lambda count: (len(count), count))
            yield Candidate({WORKERS: by_name[WORKERS].candidates[0], THREADS: fewest})
        untried = {s.name: s.candidates[0] for s in rest if s.name in _MINOR}
        if minor := {n: value for n, value in untried.items() if not any(n in t for t in tried)}:
            yield Candidate(minor)

    return filter(is_new, in_order())


def _values(setting: SettingSeen, best: Changes) -> Sequence[str]:
    """Once a value has been taken, only those that come after it are left."""
    values = setting.candidates
    return (
        values[values.index(best[setting.name]) :] if best.get(setting.name) in values else values
    )


def _cost(setting: SettingSeen, seen: Observations) -> float:
    """How much the findings that call for a setting slow the job, or 0. A cure comes first."""
    costs = [0.0]
    for finding in seen.findings:
        is_named = any(cure.setting == setting.name for cure in finding.cures)
        if is_named or finding.cause in setting.causes:
            costs.append(finding.slowdown * (1 if is_named else 0.5))
    return max(costs)
