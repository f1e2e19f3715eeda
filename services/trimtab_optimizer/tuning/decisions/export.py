"""An experiment's trials as CSV, and as an Optuna study in a SQLite file."""

import csv
import io
from collections.abc import Sequence

from trimtab_core.messages import format_time
from trimtab_core.spreadsheets import not_a_formula
from trimtab_experiments.ranking import observation_of
from trimtab_experiments.spec import spec_of
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Trial
from trimtab_search.space import Choices, Space

_CONFIRMATION_COLUMNS = ("final_runs", "interval_low", "interval_high", "tied_with_best")


def as_csv(experiment: Experiment, trials: Sequence[Trial]) -> bytes:
    """Parameters and metrics have prefixes, so that no name can clash with another column."""
    spec = spec_of(experiment)
    # An edit of a benchmark may have left jobs with other items than it has now.
    names = [parameter.name for parameter in spec.parameters]
    names = list(dict.fromkeys([*names, *(name for trial in trials for name in trial.values)]))
    seen = sorted({metric for trial in trials for metric in trial.metrics})
    metrics = list(
        dict.fromkeys([*(each.metric for each in spec.objectives if each.metric), *seen])
    )
    spreads = [metric for metric in metrics if any(metric in trial.spread for trial in trials)]
    outdated = set(experiment.benchmark.outdated_jobs if experiment.benchmark else ())
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [
            *("number", "name", "state", "reason", "best", "pareto_front", "broken_limits"),
            *(("build", "run") if experiment.benchmark else ()),
            *(f"param_{name}" for name in names),
            *(f"metric_{metric}" for metric in metrics),
            *(f"spread_{metric}" for metric in spreads),
            *("runs", "started_at", "ended_at", "message", "notes"),
            *(["outdated"] if experiment.benchmark else ()),
            *(() if experiment.benchmark else _CONFIRMATION_COLUMNS),
        ]
    )
    for trial in trials:
        cells = [
            *(trial.number, trial.name, trial.state, trial.reason),
            int(experiment.best is not None and experiment.best.name == trial.name),
            int(trial.name in experiment.pareto_front),
            " ".join(trial.broken_limits),
            *((trial.benchmark.build, trial.benchmark.run) if trial.benchmark else ()),
            *(trial.values.get(name, "") for name in names),
            *(trial.metrics.get(metric, "") for metric in metrics),
            *(trial.spread.get(metric, "") for metric in spreads),
            len(trial.runs),
            *(format_time(time) if time else "" for time in (trial.started_at, trial.ended_at)),
            trial.message,
            "; ".join(trial.notes),
            *([int(trial.number in outdated)] if experiment.benchmark else ()),
        ]
        if not experiment.benchmark:
            confirmed = _confirmation_fields(experiment, trial)
            cells += [confirmed.get(column, "") for column in _CONFIRMATION_COLUMNS]
        writer.writerow([not_a_formula(str(cell)) for cell in cells])
    return text.getvalue().encode()


def as_study(experiment: Experiment, trials: Sequence[Trial]) -> bytes:
    # Optuna takes a second to import, and most services never export a study.
    from trimtab_search.studies.export import ExportedTrial, study_file

    spec = spec_of(experiment)
    dimensions = Space(spec.parameters).dimensions
    for name, value in spec.baseline.items():
        # A study takes no value outside a distribution, and the baseline may have one.
        if dimensions[name].find(value) is None:
            seen = [value, *(trial.values[name] for trial in trials)]
            dimensions[name] = Choices(tuple(dict.fromkeys(seen)))
    attributes = {}
    if experiment.best:
        # Optuna's own `best_trial` is the highest figure, which may be a lucky run's.
        attributes["best_trial"] = experiment.best.name
        for key, said in (("confirmation", experiment.confirmation), ("gain", experiment.gain)):
            if said:
                attributes[key] = said.message
    exported = (
        ExportedTrial(
            observation_of(spec, trial),
            {
                "trial": trial.name,
                "reason": trial.reason,
                **_confirmation_fields(experiment, trial),
                **{f"metric_{name}": value for name, value in trial.metrics.items()},
            },
            trial.curve,
            trial.started_at,
            trial.ended_at,
        )
        for trial in trials
    )
    maximize = {objective.metric: objective.maximize for objective in spec.objectives}
    return study_file(experiment.name, dimensions, maximize, attributes, exported)


def _confirmation_fields(experiment: Experiment, trial: Trial) -> dict[str, float]:
    best, confirmation = experiment.best, experiment.confirmation
    if best is None or confirmation is None:
        return {}
    if trial.name == best.name:
        ends = zip(("interval_low", "interval_high"), confirmation.interval, strict=False)
        return {"final_runs": confirmation.runs, **dict(ends)}
    return {"tied_with_best": 1} if trial.name in confirmation.tied else {}
