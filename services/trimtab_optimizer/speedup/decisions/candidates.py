"""What is worth a trial next: what like jobs have taught, the cures, and then whatever applies."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trimtab_core.states import CauseName
from trimtab_optimizer.speedup.decisions.runs import Changes
from trimtab_protos.trimtab.collector.v1 import Finding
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
# The first cure is given up when this many of its values have not helped, and others after one.
_MOST_MISSES = 2
# Workers that only just keep pace make the job wait whenever a batch is slow.
_SPARE_WORKERS = 1.2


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
    settings = {s.name: s for s in seen.settings if s.candidates and s.name not in ruled_out}
    return (
        each
        for each in _in_order(settings, seen.findings, best, tried)
        if each.changes not in tried and not each.changes.items() <= best.items()
    )


def _in_order(
    settings: Mapping[str, SettingSeen],
    findings: Sequence[Finding],
    best: Changes,
    tried: Collection[Changes],
) -> Iterator[Candidate]:
    called_for = [
        (rank, cure.setting, each)
        for each in findings
        for rank, cure in enumerate(each.cures)
        if cure.setting in settings
    ]
    # Each finding's first cure comes before any finding's second.
    called_for.sort(key=lambda each: each[0])
    cures = [name for _, name, _ in called_for]
    for rank, name, finding in called_for:
        values = _beyond(settings[name], best.get(name))
        if name == WORKERS and name in best:
            values = _enough_workers(values, int(best[name]) * finding.slowdown)
        is_main_hope = name == cures[0] and name not in best
        for place, value in enumerate(values[: _MOST_MISSES if is_main_hope else 1]):
            yield Candidate({name: value}, is_likely=not (place or rank))
    if THREADS in settings and WORKERS in cures and WORKERS not in best:
        # Workers may find no core free until the model's threads leave them one.
        threads = settings[THREADS]
        fewest = min([threads.value, *threads.candidates], key=lambda count: (len(count), count))
        if fewest != threads.value:
            yield Candidate({WORKERS: settings[WORKERS].candidates[0], THREADS: fewest})
    causes = {each.cause for each in findings}
    # A run may be too short for a diagnosis, so a count that has helped goes on with no finding.
    rest = [s for s in settings.values() if s.name not in best or s.name in (THREADS, WORKERS)]
    rest.sort(key=lambda each: not causes.intersection(each.causes))
    minor = {}
    for setting in rest:
        if setting.name in _MINOR and not causes.intersection(setting.causes):
            if not any(setting.name in changes for changes in tried):
                minor[setting.name] = setting.candidates[0]
            continue
        # The best count of threads may be any, and whoever asks for a setting wants it tried.
        is_thorough = setting.name == THREADS or setting.risk
        values = setting.candidates if is_thorough else _beyond(setting, best.get(setting.name))[:1]
        for value in values:
            yield Candidate({setting.name: value})
    yield Candidate(minor)


def _beyond(setting: SettingSeen, taken: str | None) -> Sequence[str]:
    """Once a count has been taken, the search goes on in the same direction."""
    values = [value for value in setting.candidates if value != taken]
    if taken is None or not all(each.isdecimal() for each in (taken, setting.value, *values)):
        return values
    step = int(taken) - int(setting.value)
    return [value for value in values if (int(value) - int(taken)) * step > 0]


def _enough_workers(counts: Sequence[str], needed: float) -> Sequence[str]:
    """Passes over counts that would still keep the job waiting, since each costs several runs."""
    enough = [each for each in counts if int(each) >= _SPARE_WORKERS * needed]
    return enough or sorted(counts, key=int)[-1:]
