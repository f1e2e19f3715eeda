"""Experiments and trials as tables, sentences and JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trimtab_cli.output import Row, Styled, print_table, say, state_cell
from trimtab_core.messages import to_plain
from trimtab_core.terms import PER_PRICE, typed_values, watched_metrics
from trimtab_core.units import format_seconds
from trimtab_experiments.ranking import counted_runs, ranked
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_present.trials import measurement, measurements, remarks
from trimtab_present.wording import ago, counted, pairs, sentence
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial, TrialCounts

# A trial in one of these states has a reason and a message in place of a result.
UNMEASURED = (State.FAILED, State.KILLED)
_TOP_TRIALS = 5


def experiment_json(experiment: Experiment) -> dict[str, Any]:
    plain: dict[str, Any] = to_plain(experiment)
    for trial in filter(None, [plain["best"], *plain["trials"]]):
        _tidy(trial, experiment.kind)
    for point in plain["front"]["points"] if experiment.front else ():
        point["values"] = typed_values(experiment.kind, point["values"])
    del plain["spec"]["manifest"]
    if experiment.benchmark:
        from trimtab_manifests.cpe.status import status_of

        plain |= status_of(experiment, experiment.trials)
    return plain


def trial_json(trial: Trial, kind: str) -> dict[str, Any]:
    return _tidy(to_plain(trial), kind)


def _tidy(trial: dict[str, Any], kind: str) -> dict[str, Any]:
    trial["values"] = typed_values(kind, trial["values"])
    del trial["curve"]
    return trial


def trial_count(experiment: Experiment) -> int:
    return sum(asdict(experiment.counts or TrialCounts()).values())


def print_experiments(experiments: Sequence[Experiment]) -> None:
    def row(each: Experiment) -> Row:
        metric = spec_of(each).objectives[0].metric
        return (
            each.name,
            state_cell(each.state),
            ago(each.created_at),
            str(trial_count(each)),
            metric,
            measurement(each.best, metric) if each.best else "-",
            pairs(each.best.values) if each.best else "-",
        )

    headers = ("EXPERIMENT", "STATE", "STARTED", ">TRIALS", "OBJECTIVE", ">BEST", "CONFIGURATION")
    print_table(headers, map(row, experiments))


def print_trial_list(listed: Sequence[tuple[Experiment, Trial]]) -> None:
    def row(experiment: Experiment, trial: Trial) -> Row:
        metric = spec_of(experiment).objectives[0].metric
        cells = (ago(trial.created_at), metric, measurement(trial, metric), pairs(trial.values))
        is_outdated = experiment.benchmark and trial.number in experiment.benchmark.outdated_jobs
        return (trial.name, "outdated" if is_outdated else _state(trial), *cells)

    headers = ("TRIAL", "STATE", "CREATED", "OBJECTIVE", ">VALUE", "CONFIGURATION")
    print_table(headers, (row(*each) for each in listed))


def print_trials(
    experiment: Experiment, trials: Sequence[Trial], metrics: Sequence[str] = ()
) -> None:
    names = [parameter.name for parameter in spec_of(experiment).parameters]
    metrics = metrics or watched_metrics(spec_of(experiment))
    print_table(
        (">TRIAL", *(f">{name}" for name in (*names, *metrics)), ">RUNS", "STATE", ""),
        (
            (
                str(trial.number),
                *(trial.values[name] for name in names),
                *(measurement(trial, metric) for metric in metrics),
                str(len(counted_runs(trial))),
                _state(trial),
                ", ".join(text for text, _ in remarks(experiment, trial)),
            )
            for trial in trials
        ),
    )


def print_result(experiment: Experiment, *, every_trial: bool = False) -> None:
    if experiment.benchmark:
        from trimtab_cli.show.benchmarks import print_benchmark

        print_benchmark(experiment, every_build=every_trial)
        return
    if experiment.speedup and experiment.speedup.result:
        from trimtab_cli.show.speedups import print_speedup

        print_trials(experiment, experiment.trials)
        say()
        print_speedup(experiment)
        return
    if trials := experiment.trials if every_trial else _leading(experiment):
        print_trials(experiment, trials)
        say()
    _print_front(experiment)
    counts = asdict(experiment.counts or TrialCounts())
    others = ", ".join(
        f"{n} {state}" for state, n in counts.items() if n and state != State.SUCCEEDED
    )
    trials_text = counted(trial_count(experiment), "trial") + (f" ({others})" if others else "")
    say(
        f"{experiment.name} {'' if experiment.ended_at else 'is '}{experiment.state} after "
        f"{trials_text} and {format_seconds(experiment.seconds)}"
        + (f": {experiment.message}." if experiment.message else "."),
        "red" if experiment.state == State.FAILED else "",
    )
    if experiment.warm_start:
        sources = (
            f"{each.experiment} ({counted(each.trials, 'trial')}, weight {each.weight:.2f})"
            for each in experiment.warm_start
        )
        say(f"Started from: {', '.join(sources)}")
    for text in experiment.notes:
        say(f"Note: {text}.", "yellow")
    if best := experiment.best:
        _print_best(experiment, best)
    elif experiment.state == State.RUNNING and not experiment.trials:
        say(f"Follow it with: trimtab resume {experiment.name} --wait")
    elif failed := next((t for t in experiment.trials if t.state == State.FAILED), None):
        say(f"See its output with: trimtab logs {failed.name}")


def _print_best(experiment: Experiment, best: Trial) -> None:
    count = len(counted_runs(best))
    runs = f" (mean of {count} runs)" if count > 1 else ""
    title = "Best" if experiment.state == State.SUCCEEDED else "Best so far"
    say(f"{title}: {pairs(best.values)} gives {measurements(experiment, best)}{runs}", "bold")
    for said in (experiment.confirmation, experiment.gain, experiment.cost):
        if said:
            say(sentence(said.message))
    if experiment.deploy:
        say(f"Deploy it with: {experiment.deploy}")
        say(f"Load it with: {experiment.load_command}")
    elif experiment.reproduce:
        say(f"Reproduce it with: {experiment.reproduce}")


def _print_front(experiment: Experiment) -> None:
    """Left out if the table of a search for these two objectives has shown the same."""
    spec, front = spec_of(experiment), experiment.front
    if not (front and experiment.trials):
        return
    trials = [experiment.trials[point.trial - 1] for point in front.points]
    is_shown = {front.throughput, front.latency} <= set(watched_metrics(spec))
    if is_shown and {trial.name for trial in trials} <= set(experiment.pareto_front):
        return
    say("Throughput against latency:")
    per_price = [f"{front.throughput}{PER_PRICE}"] if spec.price else []
    print_trials(experiment, trials, [front.throughput, front.latency, *per_price])
    say()


def _leading(experiment: Experiment) -> list[Trial]:
    """The Pareto front or the best few, and the baseline. A lucky run alone makes no leader."""
    spec = spec_of(experiment)
    usable = ranked(spec, experiment.trials)
    if experiment.best and experiment.confirmation and experiment.confirmation.runs:
        best = experiment.best.name
        usable = sorted((t for t in usable if t.stage), key=lambda trial: trial.name != best)
    tied = experiment.confirmation.tied if experiment.confirmation else []
    leading = [t for t in ranked(spec, experiment.trials) if t.name in experiment.pareto_front] or [
        trial for place, trial in enumerate(usable) if place < _TOP_TRIALS or trial.name in tied
    ]
    if leading and spec.baseline and experiment.trials[0] not in leading:
        leading.append(experiment.trials[0])
    return leading


def _state(trial: Trial) -> Styled:
    return state_cell(trial.state, f" ({trial.reason})" * (trial.state in UNMEASURED))
