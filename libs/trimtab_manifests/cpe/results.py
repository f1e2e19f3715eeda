"""A benchmark's results: the jobs of each combination, their mean, and the best of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_manifests.cpe.jobs import benchmark_of, current_jobs, is_searching, record_of
from trimtab_manifests.cpe.names import pairs_id
from trimtab_manifests.cpe.profiles import AUTO_TUNED
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkResult, Experiment, Reading, Trial
from trimtab_search.statistics import summarize

# What a comparison sets side by side.
BUILD, CONFIGURATION = "build", "configuration"


class Cell(NamedTuple):
    build: str
    scenario_id: str
    config_id: str
    key: str


def minimizes(experiment: Experiment) -> bool:
    return not spec_of(experiment).objectives[0].maximize


def reading_of(trial: Trial) -> Reading | None:
    """The job's result, once it is final."""
    is_final = trial.state == State.SUCCEEDED and not is_searching(trial)
    return record_of(trial).reading if is_final else None


def results_of(experiment: Experiment, trials: Sequence[Trial]) -> list[BenchmarkResult]:
    """One result for each combination, ordered by build and then by when it first ran."""
    builds = {build.name: index for index, build in enumerate(benchmark_of(experiment).builds)}
    cells = sorted(
        _cells(current_jobs(experiment, trials)).items(), key=lambda entry: builds[entry[0].build]
    )
    results = [_result(cell, jobs) for cell, jobs in cells]
    contests: dict[tuple[str, str, str], list[BenchmarkResult]] = {}
    for result in results:
        contests.setdefault((result.build, result.scenario_id, result.key), []).append(result)
    for rivals in contests.values():
        (min if minimizes(experiment) else max)(rivals, key=lambda rival: rival.mean).best = True
    return [result for rivals in contests.values() for result in rivals]


def best_trial(experiment: Experiment, trials: Sequence[Trial]) -> Trial | None:
    """A job of the latest build's best combination, with that combination's mean as its metric."""
    latest = benchmark_of(experiment).builds[-1].name
    cells = _cells(
        trial for trial in current_jobs(experiment, trials) if record_of(trial).build == latest
    )
    if not cells:
        return None
    key = next(iter(cells)).key
    means = {cell: fmean(_values(jobs)) for cell, jobs in cells.items() if cell.key == key}
    best = (min if minimizes(experiment) else max)(means, key=means.__getitem__)
    return replace(cells[best][0], metrics={key: means[best]}, benchmark=None)


def in_brief(result: BenchmarkResult) -> BenchmarkResult:
    """The result without its repetitions, so that it fits into an event."""
    return replace(result, values=[], jobs=[])


def _cells(trials: Iterable[Trial]) -> dict[Cell, list[Trial]]:
    cells: dict[Cell, list[Trial]] = {}
    for trial in trials:
        if (reading := reading_of(trial)) is not None:
            job = record_of(trial)
            ids = pairs_id(job.scenarios), pairs_id(job.configurations)
            cells.setdefault(Cell(job.build, *ids, reading.key), []).append(trial)
    return cells


def _values(jobs: Sequence[Trial]) -> list[float]:
    return [reading.value for reading in map(reading_of, jobs) if reading is not None]


def _result(cell: Cell, jobs: list[Trial]) -> BenchmarkResult:
    jobs = sorted(jobs, key=lambda trial: record_of(trial).run)
    summary, last = summarize(values := _values(jobs)), record_of(jobs[-1])
    low, high = summary.interval or (None, None)
    configurations = dict(last.configurations)
    if last.search is not None:
        name, samples = jobs[-1].name.partition("/")[2], len(last.search.rounds)
        configurations[AUTO_TUNED] = f"[job]\n{name}\n[samples]\n{samples}\n{last.search.profile}"
    return BenchmarkResult(
        **cell._asdict(),
        scenarios=last.scenarios,
        configurations=configurations,
        values=values,
        jobs=[trial.name for trial in jobs],
        mean=summary.mean,
        low=low,
        high=high,
    )
