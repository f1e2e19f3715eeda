"""Spaces and trials as Optuna sees them. Importing this takes a second, so do it late."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from trimtab_core.terms import format_limit
from trimtab_experiments.ranking import excess
from trimtab_experiments.states import FAILED, SUCCEEDED
from trimtab_optimizer.tuning.decisions.metrics import EARLY_STOPPED
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.space import Choices, Dimension, magnitude

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class Axis:
    """One parameter's distribution. With `by_index`, choices are the numbers 0, 1, 2 and so on."""

    def __init__(self, dimension: Dimension, *, by_index: bool = False) -> None:
        self._dimension = dimension
        self._by_index = by_index
        self.distribution = self._distribution()

    def encode(self, text: str) -> Any:
        dimension = self._dimension
        if isinstance(dimension, Choices):
            if self._by_index:
                return self._ordered(dimension).index(text)
            return _tidy(magnitude(text) or 0) if dimension.by_magnitude else text
        return int(float(text)) if isinstance(self.distribution, IntDistribution) else float(text)

    def decode(self, value: Any) -> str:
        dimension = self._dimension
        if isinstance(dimension, Choices):
            if self._by_index:
                return self._ordered(dimension)[int(value)]
            return dimension.by_magnitude[value] if dimension.by_magnitude else str(value)
        return dimension.nearest(value)

    def _distribution(self) -> BaseDistribution:
        dimension = self._dimension
        if isinstance(dimension, Choices):
            if self._by_index:
                return IntDistribution(0, dimension.size - 1)
            numbers = [_tidy(number) for number in dimension.by_magnitude]
            return CategoricalDistribution(numbers or dimension.values)
        low, step = dimension.low, dimension.step
        if step is None:
            return FloatDistribution(float(low), float(dimension.high), log=dimension.log)
        last = dimension.at(int(dimension.size) - 1)
        if low == int(low) and step == int(step):
            return IntDistribution(int(low), int(last), log=dimension.log, step=int(step))
        return FloatDistribution(float(low), float(last), step=float(step))

    @staticmethod
    def _ordered(choices: Choices) -> Sequence[str]:
        return list(choices.by_magnitude.values()) or choices.values


def directions(spec: ExperimentSpec) -> list[Literal["maximize", "minimize"]]:
    return ["maximize" if objective.maximize else "minimize" for objective in spec.objectives]


def outcome(
    spec: ExperimentSpec, trial: Trial
) -> tuple[TrialState, list[float] | None, dict[str, float]] | None:
    """A trial's state, values and constraints. None if it says nothing of its configuration."""
    if trial.state == SUCCEEDED:
        values = [trial.metrics[objective.metric] for objective in spec.objectives]
        constraints = {format_limit(x): excess(x, trial.metrics) for x in spec.limits}
        return TrialState.COMPLETE, values, constraints
    if trial.reason == EARLY_STOPPED:
        return TrialState.PRUNED, None, {}
    return (TrialState.FAIL, None, {}) if trial.state == FAILED else None


def study_of(
    name: str, spec: ExperimentSpec, trials: Sequence[Trial], numeric: Mapping[str, bool]
) -> optuna.Study:
    """An earlier experiment as history, with those of its parameters that `numeric` names."""

    def encode(parameter: str, text: str) -> Any:
        number = magnitude(text) if numeric[parameter] else None
        return text if number is None else number

    study = optuna.create_study(
        study_name=name, directions=directions(spec), sampler=optuna.samplers.RandomSampler()
    )
    for trial in trials:
        if found := outcome(spec, trial):
            state, values, constraints = found
            params = {n: encode(n, text) for n, text in trial.values.items() if n in numeric}
            study.add_trial(
                optuna.trial.create_trial(
                    state=state,
                    values=values,
                    params=params,
                    distributions={n: _holding(value) for n, value in params.items()},
                    constraints=constraints,
                )
            )
    return study


def _holding(value: str | float) -> BaseDistribution:
    if isinstance(value, str):
        return CategoricalDistribution([value])
    return FloatDistribution(value, value)


def _tidy(number: float) -> int | float:
    return int(number) if abs(number) < 2**53 and number == int(number) else number
