"""Follows experiments to their end, with a line on standard error for each trial."""

import signal
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime

import typer
from rich.text import Text

import trimtab
from trimtab_cli.notices import visible
from trimtab_cli.output import console, note, print_json, say
from trimtab_cli.show.experiments import experiment_json, print_result
from trimtab_experiments.spec import most_trials, spec_of
from trimtab_experiments.states import State
from trimtab_present.trials import measurements
from trimtab_present.wording import figure, pairs
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial


def follow_to_the_end(
    client: trimtab.Client, names: Sequence[str], *, as_json: bool, stop_on_interrupt: bool
) -> None:
    """Print the results, and exit with 1 unless every experiment succeeded."""
    try:
        if stop_on_interrupt:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        ended = [_follow(client, name) for name in names]
    except KeyboardInterrupt:
        if not stop_on_interrupt:
            note(f"no longer waiting; `trimtab stop {names[-1]}` stops the experiment")
            raise
        for name in names:
            note(f"stopping {name}")
            if not client.stop_experiment(name).at_caller:
                note(f"`trimtab resume {name}` goes on with it")
        ended = [client.experiment(name) for name in names]
    print_results(ended, as_json=as_json)
    if any(experiment.state != State.SUCCEEDED for experiment in ended):
        raise typer.Exit(1)


def print_results(experiments: Sequence[Experiment], *, as_json: bool) -> None:
    if as_json:
        plain = [experiment_json(experiment) for experiment in experiments]
        print_json(plain[0] if len(plain) == 1 else plain)
        return
    for experiment in experiments:
        say()
        print_result(experiment)


def _follow(client: trimtab.Client, name: str) -> Experiment:
    # Each trial that has had its line, with the time of its end, since a trial may run again.
    reported: set[tuple[int, datetime | None]] = set()
    said: set[str] = set()
    stderr = console(stderr=True)
    with stderr.status("") if stderr.is_terminal else nullcontext() as spinner:
        for experiment in client.watch_experiment(name):
            if experiment.benchmark and not reported:
                over = {build.name for build in experiment.benchmark.builds if build.superseded}
                old = (t for t in experiment.trials if t.benchmark and t.benchmark.build in over)
                reported = {(trial.number, trial.ended_at) for trial in old}
            outdated = set(experiment.benchmark.outdated_jobs if experiment.benchmark else ())
            for trial in (each for each in experiment.trials if each.number not in outdated):
                if trial.ended_at and (trial.number, trial.ended_at) not in reported:
                    reported.add((trial.number, trial.ended_at))
                    stderr.print(_line(experiment, trial), soft_wrap=True)
            for text in _announcements(experiment):
                if text not in said:
                    said.add(text)
                    note(text)
            if spinner:
                spinner.update(Text(visible(_activity(experiment)), "dim"))
    return experiment


def _announcements(experiment: Experiment) -> list[str]:
    texts = list(experiment.notes)
    if experiment.warm_start:
        earlier = ", ".join(each.experiment for each in experiment.warm_start)
        texts.append(f"starting from what was learned in {earlier}")
    if experiment.state == State.PAUSED:
        texts.append(f"paused; waiting for `trimtab resume {experiment.name}`")
    if _is_confirming(experiment):
        texts.append("measuring the leaders again")
    return texts


def _total(experiment: Experiment) -> int:
    spec = spec_of(experiment)
    most = spec.max_trials if experiment.benchmark else most_trials(spec)
    return max(int(min(spec.max_trials, most)), len(experiment.trials))


def _is_confirming(experiment: Experiment) -> bool:
    trials = experiment.trials
    return (
        experiment.state == State.RUNNING
        and experiment.best is not None
        and bool(spec_of(experiment).confirmations)
        and (len(trials) == _total(experiment) or experiment.best.round == len(trials))
        and all(trial.ended_at for trial in trials)
        and sum(trial.state == State.SUCCEEDED for trial in trials) > 1
    )


def _line(experiment: Experiment, trial: Trial) -> Text:
    total = str(_total(experiment))
    line = Text(f"[{trial.number:>{len(total)}}/{total}] ")
    job = trial.benchmark
    values = {**trial.values, "build": job.build, "run": str(job.run)} if job else trial.values
    line.append(visible(f"{pairs(values)}  "))
    if trial.state != State.SUCCEEDED:
        style = "red" if trial.state == State.FAILED else "yellow"
        return line.append(visible(f"{trial.reason}: {trial.message}"), style)
    if job:
        found = f"{job.reading.key}={figure(job.reading.value)}" if job.reading else "done"
        return line.append(visible(found), "bold")
    line.append(visible(measurements(experiment, trial)), "bold")
    if trial.broken_limits:
        line.append(visible(f"  breaks {', '.join(trial.broken_limits)}"), "yellow")
    return line


def _activity(experiment: Experiment) -> str:
    busy = [str(trial.number) for trial in experiment.trials if not trial.ended_at]
    doing = f"running trial {', '.join(busy)}" if busy else "choosing the next trial"
    if _is_confirming(experiment):
        doing = "measuring the leaders again"
    if not busy and experiment.state == State.PAUSED:
        doing = "paused"
    if best := experiment.best:
        doing += f"; best so far {measurements(experiment, best)} (trial {best.number})"
    return doing
