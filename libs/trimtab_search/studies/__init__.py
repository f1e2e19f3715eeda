"""Spaces and trials as Optuna sees them. Importing this takes a second, so do it late.

`codings` turns values into Optuna's, `live` asks a sampler of Optuna's, and `export` writes a file.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from trimtab_search.problem import Observation, Outcome

FINISHED = {
    Outcome.MEASURED: TrialState.COMPLETE,
    Outcome.FAILED: TrialState.FAIL,
    Outcome.PRUNED: TrialState.PRUNED,
}

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def new_study(
    maximize: Sequence[bool], name: str | None = None, storage: BaseStorage | None = None
) -> optuna.Study:
    return optuna.create_study(
        study_name=name,
        storage=storage,
        directions=["maximize" if each else "minimize" for each in maximize],
        sampler=RandomSampler(),
    )


def finished_trial(
    trial: Observation, params: dict[str, Any], distributions: Mapping[str, BaseDistribution]
) -> FrozenTrial:
    return optuna.trial.create_trial(
        state=FINISHED[trial.outcome],
        values=trial.results or None,
        params=params,
        distributions=dict(distributions),
        constraints=dict(trial.excesses),
    )
