"""`TransferSampler` and TPE, on an Optuna study that is rebuilt for each request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import TrialState

from trimtab_optimizer.compat.suggestion.parameters import Choices, Finite, Parameter, Steps
from trimtab_optimizer.compat.suggestion.problem import Point, Problem, State, Trial
from trimtab_optimizer.compat.suggestion.settings import Algorithm
from trimtab_search.bayes import TransferSampler

_MODELLED_TRIALS = 1000
# Optuna looks for a choice by walking through all of them.
_LONGEST_NUMERIC_LIST = 1000

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class _Coding:
    """A parameter as Optuna sees it."""

    distribution: BaseDistribution
    encode: Callable[[str], Any]
    decode: Callable[[Any], str]


class RebuiltStudy:
    def __init__(self, problem: Problem, seed: int) -> None:
        bayesian = problem.settings.algorithm is Algorithm.BAYESIAN
        self._codings = {p.name: _coding(p, bayesian) for p in problem.space.parameters}
        self._distributions = {name: each.distribution for name, each in self._codings.items()}
        self._study = optuna.create_study(sampler=self._sampler(problem, seed))
        self._proposed: Point | None = None
        states = {
            State.MEASURED: TrialState.COMPLETE,
            State.RUNNING: TrialState.RUNNING,
            # TPE ignores a failed trial, and ranks a pruned one last.
            State.FAILED: TrialState.FAIL if bayesian else TrialState.PRUNED,
        }
        for trial in _best_and_latest([t for t in problem.trials if t.state in states]):
            loss = trial.loss if trial.state is State.MEASURED else None
            self._add(trial.point, states[trial.state], loss)

    def propose(self) -> Point:
        params = self._study.ask(self._distributions).params
        self._proposed = tuple(each.decode(params[name]) for name, each in self._codings.items())
        return self._proposed

    def reserve(self, point: Point) -> None:
        if point != self._proposed:
            self._add(point, TrialState.RUNNING, None)

    def _sampler(self, problem: Problem, seed: int) -> BaseSampler:
        settings = problem.settings
        if settings.algorithm is Algorithm.BAYESIAN:
            return TransferSampler(self._distributions, seed=seed)
        return TPESampler(
            seed=seed,
            n_startup_trials=10 if settings.startup_trials is None else 0,
            multivariate=settings.algorithm is Algorithm.MULTIVARIATE_TPE,
            constant_liar=True,
        )

    def _add(self, point: Point, state: TrialState, loss: float | None) -> None:
        codings = self._codings.items()
        params = {name: c.encode(value) for (name, c), value in zip(codings, point, strict=True)}
        self._study.add_trial(
            optuna.trial.create_trial(
                state=state, value=loss, params=params, distributions=self._distributions
            )
        )


def _coding(parameter: Parameter, bayesian: bool) -> _Coding:
    if isinstance(parameter, Choices):
        if not parameter.ordered:
            return _Coding(CategoricalDistribution(parameter.values), str, str)
        # TransferSampler places numbers by their size, where TPE would see no order in them.
        if bayesian and parameter.size <= _LONGEST_NUMERIC_LIST:
            numbers = {value: number for number, value in parameter.ordered.items()}
            choices = CategoricalDistribution(list(parameter.ordered))
            return _Coding(choices, numbers.__getitem__, parameter.ordered.__getitem__)
    if isinstance(parameter, Finite) and not (isinstance(parameter, Steps) and parameter.log):
        return _Coding(IntDistribution(0, parameter.size - 1), parameter.index, parameter.value)
    return _Coding(FloatDistribution(0, 1), parameter.position, parameter.at)


def _best_and_latest(trials: Sequence[Trial]) -> Sequence[Trial]:
    if len(trials) <= _MODELLED_TRIALS:
        return trials
    half = _MODELLED_TRIALS // 2
    return [*sorted(trials[:-half], key=lambda trial: trial.loss)[:half], *trials[-half:]]
