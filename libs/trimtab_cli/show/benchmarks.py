"""Benchmarks, their comparisons and their operators as tables and sentences."""

from collections.abc import Sequence

from trimtab_cli.output import Row, print_table, say, state_cell
from trimtab_core.units import format_seconds
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_manifests.cpe.jobs import benchmark_of, current_builds, current_jobs, record_of
from trimtab_manifests.cpe.profiles import AUTO_TUNED
from trimtab_manifests.cpe.results import BUILD, minimizes, results_of
from trimtab_present.trials import interval_of, mean_of
from trimtab_present.wording import ago, change, counted, pairs
from trimtab_protos.trimtab.optimizer import v1 as api

_MOST_SHOWN_FAILURES = 10


def print_benchmarks(benchmarks: Sequence[api.Experiment]) -> None:
    def row(each: api.Experiment) -> Row:
        counts, builds = each.counts or api.TrialCounts(), benchmark_of(each).builds
        return (
            each.name,
            state_cell(each.state),
            ago(each.created_at),
            f"{counts.succeeded}/{spec_of(each).max_trials}",
            str(counts.failed),
            str(len(builds)),
            builds[-1].name,
        )

    headers = ("BENCHMARK", "STATE", "STARTED", ">JOBS", ">FAILED", ">BUILDS", "LATEST")
    print_table(headers, map(row, benchmarks))


def print_benchmark(experiment: api.Experiment, *, every_build: bool) -> None:
    name, benchmark = experiment.name, benchmark_of(experiment)
    builds = [b.name for b in benchmark.builds] if every_build else current_builds(benchmark)
    results = [each for each in results_of(experiment, experiment.trials) if each.build in builds]
    if results:
        _print_results(results, with_build=len(benchmark.builds) > 1)
        say(f"\n{'Lower' if minimizes(experiment) else 'Higher'} is better.", "dim")
    jobs, outdated = current_jobs(experiment, experiment.trials), len(benchmark.outdated_jobs)
    failed = [t for t in jobs if t.state == State.FAILED and record_of(t).build in builds]
    for trial in failed[:_MOST_SHOWN_FAILURES]:
        job = record_of(trial)
        which = f"{pairs(trial.values)}{', ' * bool(trial.values)}build {job.build}, run {job.run}"
        say(f"{trial.name} ({which}): {trial.reason}: {trial.message}", "red")
    if len(failed) > _MOST_SHOWN_FAILURES:
        say(f"and {len(failed) - _MOST_SHOWN_FAILURES:,} more failed jobs", "red")
    done = sum(trial.state == State.SUCCEEDED for trial in jobs)
    say(
        f"{name} {'' if experiment.ended_at else 'is '}{experiment.state} after "
        f"{format_seconds(experiment.seconds)}, with {done:,} of "
        f"{counted(spec_of(experiment).max_trials - outdated, 'job')} done."
    )
    if experiment.state == State.PAUSED and experiment.message:
        say(f"It waits: {experiment.message}.")
    if outdated:
        say(
            f"Left out: {counted(outdated, 'job')} that an edit outdated; `trimtab export` has all."
        )
    for text in experiment.notes:
        say(f"Note: {text}.", "yellow")
    if failed and experiment.state == State.FAILED:
        say(f"See why with `trimtab logs {failed[0].name}`; `trimtab resume {name}` tries again.")
    elif results and (len(benchmark.builds) > 1 or not all(each.best for each in results)):
        say(f"Tell real differences from noise with: trimtab compare {name}")


def print_comparison(comparison: api.Comparison) -> None:
    by_build = comparison.by == BUILD

    def row(difference: api.Difference) -> Row:
        baseline, candidate = difference.baseline, difference.candidate
        assert baseline is not None
        assert candidate is not None
        sides = [(r.build if by_build else r.config_id) for r in (baseline, candidate)]
        shared = [candidate.scenario_id, candidate.config_id if by_build else ""]
        low, high = difference.change_low, difference.change_high
        return (
            " ".join(filter(None, shared)) or "-",
            candidate.key,
            *(sides[0], mean_of(baseline), sides[1], mean_of(candidate)),
            "-" if difference.change is None else change(difference.change),
            "-" if low is None or high is None else f"{change(low)} to {change(high)}",
            state_cell(difference.verdict),
        )

    if comparison.differences:
        headers = ("CASE", "KEY", "BASELINE", ">MEAN", "CANDIDATE", ">MEAN", ">CHANGE", ">INTERVAL")
        print_table((*headers, "VERDICT"), map(row, comparison.differences))
    for gap in comparison.gaps:
        say(f"Note: {gap}.", "yellow")


def print_operators(operators: Sequence[api.Operator]) -> None:
    print_table(
        ("OPERATOR", "API VERSION", "KIND", "ADAPTOR", "INSTALL"),
        ((o.name, o.job_api_version, o.job_kind, o.adaptor, o.install) for o in operators),
    )


def _print_results(results: Sequence[api.BenchmarkResult], *, with_build: bool) -> None:
    values = [{**each.scenarios, **each.configurations} for each in results]
    names = [n for n in dict.fromkeys(n for each in values for n in each) if n != AUTO_TUNED]
    contested = {(each.build, each.scenario_id, each.key) for each in results if not each.best}
    print_table(
        (*["BUILD"] * with_build, *names, "KEY", ">MEAN", ">95% INTERVAL", ">RUNS", ""),
        (
            (
                *[each.build] * with_build,
                *(given.get(name, "-") for name in names),
                each.key,
                mean_of(each),
                interval_of(each),
                str(len(each.values)),
                "best" * (each.best and (each.build, each.scenario_id, each.key) in contested),
            )
            for each, given in zip(results, values, strict=True)
        ),
    )
