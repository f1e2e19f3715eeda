"""A search as an Optuna study in a SQLite file, for Optuna's plots and its dashboard."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import optuna

from trimtab_search.problem import Observation
from trimtab_search.space import Dimension
from trimtab_search.studies import FINISHED, new_study
from trimtab_search.studies.codings import by_value


@dataclass(frozen=True)
class ExportedTrial:
    observation: Observation
    attributes: Mapping[str, str | float]
    curve: Sequence[float]
    started_at: datetime | None
    ended_at: datetime | None


def study_file(
    name: str,
    dimensions: Mapping[str, Dimension],
    maximize: Mapping[str, bool],
    attributes: Mapping[str, str],
    trials: Iterable[ExportedTrial],
) -> bytes:
    """`maximize` has each objective's direction by its name. Unfinished trials are left out."""
    codings = {parameter: by_value(dimension) for parameter, dimension in dimensions.items()}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "study.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{file}")
        study = new_study(list(maximize.values()), name, storage)
        study.set_metric_names(list(maximize))
        for key, text in attributes.items():
            study.set_user_attr(key, text)
        for trial in trials:
            if (seen := trial.observation).outcome not in FINISHED:
                continue
            frozen = optuna.trial.create_trial(
                state=FINISHED[seen.outcome],
                values=seen.results or None,
                params={key: coding.encode(seen.values[key]) for key, coding in codings.items()},
                distributions={key: coding.distribution for key, coding in codings.items()},
                # As a list, which both Optuna and optuna-dashboard read.
                system_attrs={"constraints": [*seen.excesses.values()]} if seen.excesses else None,
                user_attrs=dict(trial.attributes),
                intermediate_values=dict(enumerate(trial.curve)),
            )
            if trial.started_at and trial.ended_at:
                frozen.datetime_start = trial.started_at.astimezone().replace(tzinfo=None)
                frozen.datetime_complete = trial.ended_at.astimezone().replace(tzinfo=None)
            study.add_trial(frozen)
        storage.remove_session()
        storage.engine.dispose()
        return file.read_bytes()
