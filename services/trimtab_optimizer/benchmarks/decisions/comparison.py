"""Sets a benchmark's builds, or its configurations, side by side."""

import math
from collections.abc import Container, Sequence

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.states import State
from trimtab_manifests.cpe.jobs import benchmark_of, current_jobs, record_of
from trimtab_manifests.cpe.names import pairs_id
from trimtab_manifests.cpe.results import BUILD, CONFIGURATION, minimizes, reading_of, results_of
from trimtab_optimizer.benchmarks.decisions import gaps
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_search import statistics

_MOST_LISTED = 10

Pairs = list[tuple[api.BenchmarkResult, api.BenchmarkResult]]


def compare(
    experiment: api.Experiment, trials: Sequence[api.Trial], request: api.CompareRequest
) -> api.Comparison:
    builds = [build.name for build in benchmark_of(experiment).builds]
    by = request.by or (BUILD if len(builds) > 1 else CONFIGURATION)
    if by not in (BUILD, CONFIGURATION):
        raise InvalidInputError(f"by: {by[:60]!r} must be {BUILD} or {CONFIGURATION}")
    if not 0 <= (threshold := request.threshold or 0) < math.inf:
        raise InvalidInputError("threshold: must be a share of 0 or more, such as 0.05")
    build = _one_of(builds, request.build or builds[-1], "build")
    jobs, results = current_jobs(experiment, trials), results_of(experiment, trials)
    own = [result for result in results if result.build == build]
    found = gaps.in_build(experiment, jobs, results, build)
    if by == CONFIGURATION:
        pairs = _by_configuration(own, request.baseline)
    elif request.baseline == build:
        raise InvalidInputError(f"baseline: {build} is the build being judged; name another")
    else:
        baseline = request.baseline and _one_of(builds, request.baseline, "baseline")
        baseline = baseline or build_before(build, builds, jobs)
        pairs = by_build(results, baseline, build)
        matched = {id(candidate) for _, candidate in pairs}
        if (baseline or build != builds[0]) and (alone := [r for r in own if id(r) not in matched]):
            found.append(gaps.unmatched(alone, baseline))
        if baseline:
            found += gaps.in_build(experiment, jobs, results, baseline)
    if not (pairs or found):
        raise InvalidInputError(
            f"name: {experiment.name} has no two {by}s with results for one scenario; announce "
            "a build with `trimtab build`, or list rivals under iterationSpec.configurations"
        )
    if request.threshold is None:
        differences = judge(pairs, minimizes(experiment), threshold)
        if any(len(a.values) == len(b.values) == 1 for a, b in pairs):
            found.append(f"{gaps.SINGLE_RUNS}; raise spec.repetition")
    else:
        over = {each.name for each in benchmark_of(experiment).builds if each.superseded}
        differences = judge(pairs, minimizes(experiment), threshold, over)
        found += gaps.undecided(experiment, differences, threshold)
    return api.Comparison(experiment.name, by, build, differences, list(dict.fromkeys(found)))


def build_before(build: str, builds: Sequence[str], jobs: Sequence[api.Trial]) -> str:
    """The last earlier build with results, or nothing. One in which no job failed comes first."""
    measured = {record_of(job).build for job in jobs if reading_of(job) is not None}
    broken = {record_of(job).build for job in jobs if job.state == State.FAILED}
    earlier = [name for name in reversed(builds[: builds.index(build)]) if name in measured]
    return min(earlier, key=broken.__contains__, default="")


def by_build(results: Sequence[api.BenchmarkResult], baseline: str, candidate: str) -> Pairs:
    earlier = {(r.scenario_id, r.config_id, r.key): r for r in results if r.build == baseline}
    return [
        (earlier[cell], r)
        for r in results
        if r.build == candidate and (cell := (r.scenario_id, r.config_id, r.key)) in earlier
    ]


def judge(
    pairs: Pairs, minimize: bool, threshold: float, superseded: Container[str] | None = None
) -> list[api.Difference]:
    """Compare each pair. With `superseded`, also count the runs that an undecided pair needs."""
    verdicts = statistics.compare([(a.values, b.values) for a, b in pairs], minimize=minimize)
    differences = []
    for (baseline, candidate), found in zip(pairs, verdicts, strict=True):
        difference = api.Difference(baseline, candidate, str(found.verdict), found.change)
        difference.regression = found.is_regression(threshold)
        difference.ruled_out = found.rules_out(threshold)
        if found.interval and found.change is not None:
            low, high = (end / abs(baseline.mean) for end in found.interval)
            # What is never negative cannot fall by more than all of it.
            floor = -1.0 if min(*baseline.values, *candidate.values) >= 0 else -math.inf
            difference.change_low, difference.change_high = max(low, floor), high
        if superseded is not None and not (difference.regression or difference.ruled_out):
            runs = statistics.MOST_RUNS
            if baseline.build in superseded and found.interval:
                runs = found.runs_to_decide(threshold, on_both_sides=False)
            both = found.runs_to_decide(threshold, on_both_sides=True)
            # Measuring both builds anew takes twice this many runs.
            difference.needs_baseline_runs = runs == statistics.MOST_RUNS or runs > 2 * both
            difference.runs_needed = both if difference.needs_baseline_runs else runs
            difference.more_runs = difference.runs_needed - len(candidate.values)
        differences.append(difference)
    return differences


def _by_configuration(results: Sequence[api.BenchmarkResult], baseline: str) -> Pairs:
    if baseline and results:
        baseline = pairs_id(dict(part.partition("=")[::2] for part in _parts(baseline, results)))
        _one_of(list(dict.fromkeys(result.config_id for result in results)), baseline, "baseline")
    firsts: dict[tuple[str, str], api.BenchmarkResult] = {}
    for result in results:
        if baseline in ("", result.config_id):
            firsts.setdefault((result.scenario_id, result.key), result)
    return [
        (first, result)
        for result in results
        if (first := firsts.get((result.scenario_id, result.key), result)) is not result
    ]


def _parts(config_id: str, results: Sequence[api.BenchmarkResult]) -> list[str]:
    """The `name=value` pairs of a configID, in which a value may hold a `;` of its own."""
    names, parts = {name for each in results for name in each.configurations}, list[str]()
    for piece in config_id.split(";"):
        if parts and piece.partition("=")[0] not in names:
            piece = f"{parts.pop()};{piece}"
        parts.append(piece)
    return parts


def _one_of(known: Sequence[str], name: str, field: str) -> str:
    if name not in known:
        listed = ", ".join(each[:100] for each in known[-_MOST_LISTED:])
        raise InvalidInputError(f"{field}: there is no {name[:100]!r}; use one such as {listed}")
    return name
