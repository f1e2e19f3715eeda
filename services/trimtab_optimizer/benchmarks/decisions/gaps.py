"""The ways in which a regression could go unseen. A gate passes only where there is none."""

from collections.abc import Sequence

from trimtab_experiments.states import State
from trimtab_manifests.cpe.jobs import benchmark_of, record_of
from trimtab_manifests.cpe.manifest import manifest_of
from trimtab_optimizer.benchmarks.decisions.changes import STALE
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkResult, Difference, Experiment, Trial
from trimtab_search.statistics import MOST_RUNS

SINGLE_RUNS = "one run on each side cannot show a difference"
_BOTH_BUILDS = "announce both builds again under new names, in one `trimtab build`"


def in_build(
    experiment: Experiment, jobs: Sequence[Trial], results: Sequence[BenchmarkResult], build: str
) -> list[str]:
    """What is missing from the measurements of a build. `jobs` are those that are not outdated."""
    matrix = manifest_of(experiment).matrix
    superseded = next(b.superseded for b in benchmark_of(experiment).builds if b.name == build)
    gaps = []
    if not superseded and experiment.state not in (State.SUCCEEDED, State.FAILED):
        gaps.append(f"the benchmark is {experiment.state}, and has not run every job")
    if not superseded and STALE in experiment.notes:
        gaps.append(STALE)
    failed = [
        job
        for job in jobs
        if job.state == State.FAILED
        and record_of(job).build == build
        and record_of(job).run < matrix.repetitions
    ]
    if failed:
        gaps.append(
            f"{len(failed)} of the jobs of build {build} failed, such as {failed[0].name} "
            f"({failed[0].reason})"
        )
    measured = {(each.scenario_id, each.config_id) for each in results if each.build == build}
    if not gaps and len(measured) < matrix.size:
        gaps.append(
            f"build {build} has no result for {matrix.size - len(measured):,} of the "
            f"{matrix.size:,} combinations that the benchmark has"
        )
    return gaps


def unmatched(results: Sequence[BenchmarkResult], baseline: str) -> str:
    """Describes the judged build's results that have no counterpart in the baseline."""
    return (
        f"{f'build {baseline} has' if baseline else 'earlier builds have'} no result to set "
        f"against {_label(results[0])}{_and_more(len(results))}; an edit outdates results, so "
        f"{_BOTH_BUILDS}"
    )


def undecided(
    experiment: Experiment, differences: Sequence[Difference], threshold: float
) -> list[str]:
    """Describes the hardest difference that neither shows a regression nor rules one out."""
    if not (doubtful := [each for each in differences if not (each.regression or each.ruled_out)]):
        return []
    worst = max(doubtful, key=lambda each: (each.runs_needed, each.more_runs))
    baseline, candidate = worst.baseline, worst.candidate
    assert baseline is not None
    assert candidate is not None
    if len(baseline.values) == len(candidate.values) == 1:
        doubt, count = SINGLE_RUNS, "it takes at least 1 more run"
    else:
        doubt = f"{_label(candidate)}{_and_more(len(doubtful))} may be {threshold * 100:g}% slower"
        if worst.change_low is not None and worst.change_high is not None:
            doubt += f" (a change from {worst.change_low:+.1%} to {worst.change_high:+.1%})"
        runs = f"{worst.more_runs:,} more run{'s' * (worst.more_runs != 1)}"
        count = f"about {runs} would tell"
    if worst.runs_needed >= MOST_RUNS:
        cure = "allow a larger slowdown, or make the benchmark steadier"
        return [f"{doubt}, and {MOST_RUNS:,} more runs might not tell; {cure}"]
    cure = f"raise spec.repetition to {worst.runs_needed:,}"
    over = {build.name for build in benchmark_of(experiment).builds if build.superseded}
    if candidate.build in over or (
        baseline.build in over and any(d.needs_baseline_runs for d in doubtful)
    ):
        cure += f", and {_BOTH_BUILDS}"
    return [f"{doubt}; {count}: {cure}"]


def _label(result: BenchmarkResult) -> str:
    ids = " ".join(filter(None, (result.scenario_id, result.config_id)))
    return f"{result.key} with {ids[:200]}" if ids else result.key


def _and_more(count: int) -> str:
    return f" and {count - 1:,} more" * (count > 1)
