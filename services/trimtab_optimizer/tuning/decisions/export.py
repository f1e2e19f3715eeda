"""An experiment's trials as CSV, and as an Optuna study in a SQLite file."""

import csv
import io
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trimtab_core.messages import format_time
from trimtab_core.terms import NUMBER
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
            sureness = _sureness(experiment, trial)
            cells += [sureness.get(column, "") for column in _CONFIRMATION_COLUMNS]
        writer.writerow([_not_a_formula(str(cell)) for cell in cells])
    return text.getvalue().encode()


def as_study(experiment: Experiment, trials: Sequence[Trial]) -> bytes:
    import optuna

    from trimtab_search.studies.codings import Axis, directions, outcome

    spec = spec_of(experiment)
    dimensions = Space(spec.parameters).dimensions
    for name, value in spec.baseline.items():
        # A study takes no value outside a distribution, and the baseline may have one.
        if dimensions[name].find(value) is None:
            seen = [value, *(trial.values[name] for trial in trials)]
            dimensions[name] = Choices(tuple(dict.fromkeys(seen)))
    axes = {name: Axis(dimension) for name, dimension in dimensions.items()}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "study.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{file}")
        study = optuna.create_study(
            study_name=experiment.name, storage=storage, directions=directions(spec)
        )
        study.set_metric_names([objective.metric for objective in spec.objectives])
        if experiment.best:
            # Optuna's own `best_trial` is the highest figure, which may be a lucky run's.
            study.set_user_attr("best_trial", experiment.best.name)
            for key, said in (("confirmation", experiment.confirmation), ("gain", experiment.gain)):
                if said:
                    study.set_user_attr(key, said.message)
        for trial in trials:
            if (found := outcome(spec, trial)) is None:
                continue
            state, values, constraints = found
            frozen = optuna.trial.create_trial(
                state=state,
                values=values,
                params={name: axis.encode(trial.values[name]) for name, axis in axes.items()},
                distributions={name: axis.distribution for name, axis in axes.items()},
                # As a list, which both Optuna and optuna-dashboard read.
                system_attrs={"constraints": [*constraints.values()]} if constraints else None,
                user_attrs={"trial": trial.name, "reason": trial.reason}
                | _sureness(experiment, trial)
                | {f"metric_{name}": value for name, value in trial.metrics.items()},
                intermediate_values=dict(enumerate(trial.curve)),
            )
            if trial.started_at and trial.ended_at:
                frozen.datetime_start = trial.started_at.astimezone().replace(tzinfo=None)
                frozen.datetime_complete = trial.ended_at.astimezone().replace(tzinfo=None)
            study.add_trial(frozen)
        storage.remove_session()
        storage.engine.dispose()
        return file.read_bytes()


def _sureness(experiment: Experiment, trial: Trial) -> dict[str, float]:
    best, confirmation = experiment.best, experiment.confirmation
    if best is None or confirmation is None:
        return {}
    if trial.name == best.name:
        ends = zip(("interval_low", "interval_high"), confirmation.interval, strict=False)
        return {"final_runs": confirmation.runs, **dict(ends)}
    return {"tied_with_best": 1} if trial.name in confirmation.tied else {}


def _not_a_formula(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(NUMBER, cell):
        return f"'{cell}"
    return cell
