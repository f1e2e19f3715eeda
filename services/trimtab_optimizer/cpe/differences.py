"""Sets a benchmark's builds, or its configurations, side by side."""

import math
from collections.abc import Sequence

from trimtab.errors import InvalidInputError
from trimtab_optimizer import comparison
from trimtab_optimizer.cpe.jobs import benchmark_of, record_of
from trimtab_optimizer.cpe.names import pairs_id
from trimtab_optimizer.cpe.results import minimizes, results_of
from trimtab_optimizer.engine import states
from trimtab_protos.trimtab.optimizer.v1 import (
    BenchmarkResult,
    CompareRequest,
    Comparison,
    Difference,
    Experiment,
    Trial,
)

BUILD, CONFIGURATION = "build", "configuration"
_MOST_LISTED = 10

Pairs = list[tuple[BenchmarkResult, BenchmarkResult]]


def compare(experiment: Experiment, trials: Sequence[Trial], request: CompareRequest) -> Comparison:
    builds = [build.name for build in benchmark_of(experiment).builds]
    by = request.by or (BUILD if len(builds) > 1 else CONFIGURATION)
    if by not in (BUILD, CONFIGURATION):
        raise InvalidInputError(f"by: {by[:60]!r} must be {BUILD} or {CONFIGURATION}")
    if not 0 <= request.threshold < math.inf:
        raise InvalidInputError("threshold: must be a share of 0 or more, such as 0.05")
    build = _one_of(builds, request.build or builds[-1], "build")
    results, gaps = results_of(experiment, trials), _gaps(experiment, trials, build)
    if by == CONFIGURATION:
        pairs = _by_configuration([r for r in results if r.build == build], request.baseline)
    elif request.baseline == build:
        raise InvalidInputError(f"baseline: {build} is the build being judged; name another")
    else:
        baseline = request.baseline and _one_of(builds, request.baseline, "baseline")
        pairs = by_build(results, baseline or build_before(build, builds, results), build)
    if not (pairs or gaps):
        raise InvalidInputError(
            f"name: {experiment.name} has no two {by}s with results for one scenario; announce "
            "a build with `trimtab build`, or list rivals under iterationSpec.configurations"
        )
    differences = judge(pairs, minimizes(experiment), request.threshold)
    if any(len(baseline.values) == len(candidate.values) == 1 for baseline, candidate in pairs):
        gaps.append("one run on each side cannot show a difference; raise spec.repetition")
    return Comparison(experiment.name, by, build, differences, gaps)


def build_before(build: str, builds: Sequence[str], results: Sequence[BenchmarkResult]) -> str:
    """The last earlier build that has results, or nothing."""
    measured = {result.build for result in results}
    return next((b for b in reversed(builds[: builds.index(build)]) if b in measured), "")


def by_build(results: Sequence[BenchmarkResult], baseline: str, candidate: str) -> Pairs:
    earlier = {(r.scenario_id, r.config_id, r.key): r for r in results if r.build == baseline}
    return [
        (earlier[cell], r)
        for r in results
        if r.build == candidate and (cell := (r.scenario_id, r.config_id, r.key)) in earlier
    ]


def judge(pairs: Pairs, minimize: bool, threshold: float) -> list[Difference]:
    verdicts = comparison.compare([(a.values, b.values) for a, b in pairs], minimize=minimize)
    differences = []
    for (baseline, candidate), found in zip(pairs, verdicts, strict=True):
        difference = Difference(baseline, candidate, str(found.verdict), found.change)
        difference.regression = found.is_regression(threshold)
        if found.interval and found.change is not None:
            low, high = (end / abs(baseline.mean) for end in found.interval)
            # What is never negative cannot fall by more than all of it.
            floor = -1.0 if min(*baseline.values, *candidate.values) >= 0 else -math.inf
            difference.change_low, difference.change_high = max(low, floor), high
        differences.append(difference)
    return differences


def _by_configuration(results: Sequence[BenchmarkResult], baseline: str) -> Pairs:
    if baseline and results:
        baseline = pairs_id(dict(part.partition("=")[::2] for part in _parts(baseline, results)))
        _one_of(list(dict.fromkeys(result.config_id for result in results)), baseline, "baseline")
    firsts: dict[tuple[str, str], BenchmarkResult] = {}
    for result in results:
        if baseline in ("", result.config_id):
            firsts.setdefault((result.scenario_id, result.key), result)
    return [
        (first, result)
        for result in results
        if (first := firsts.get((result.scenario_id, result.key), result)) is not result
    ]


def _parts(config_id: str, results: Sequence[BenchmarkResult]) -> list[str]:
    """Its `name=value` pairs, in which a value may hold a `;` of its own."""
    names, parts = {name for each in results for name in each.configurations}, list[str]()
    for piece in config_id.split(";"):
        if parts and piece.partition("=")[0] not in names:
            piece = f"{parts.pop()};{piece}"
        parts.append(piece)
    return parts


def _gaps(experiment: Experiment, trials: Sequence[Trial], build: str) -> list[str]:
    gaps = []
    superseded = next(b.superseded for b in benchmark_of(experiment).builds if b.name == build)
    if not superseded and experiment.state not in (states.SUCCEEDED, states.FAILED):
        gaps.append(f"the benchmark is {experiment.state}, and has not run every job")
    failed = [t for t in trials if record_of(t).build == build and t.state == states.FAILED]
    # A failed job whose values an edit has since removed leaves the benchmark succeeded.
    if failed and (superseded or experiment.state != states.SUCCEEDED):
        gaps.append(f"{len(failed)} of the jobs of build {build} failed, such as {failed[0].name}")
    return gaps


def _one_of(known: Sequence[str], name: str, field: str) -> str:
    if name not in known:
        listed = ", ".join(each[:100] for each in known[-_MOST_LISTED:])
        raise InvalidInputError(f"{field}: there is no {name[:100]!r}; use one such as {listed}")
    return name
